"""Format numbers as the page writes them."""


def number(value: float) -> str:
    """Round to three digits, but 65536 stays as it is."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:z.3g}"


def percent(share: float) -> str:
    return f"{number(100 * share)}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
