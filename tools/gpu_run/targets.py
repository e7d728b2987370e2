"""The speed targets, read from the benchmarks' JSON. Each ratio is between rows of one table."""

import dataclasses
import json
from pathlib import Path

from gpu_run.plan import JOBS

WITH_TP = ("Megatron", "verl logprob", "Liger vocab", "Transformer Engine")
LOSS_INSIDE = "megatron-kl, loss inside"


@dataclasses.dataclass(frozen=True)
class Target:
    """`value` is None if it wasn't measured. One of the two bounds is given."""

    what: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    def as_row(self) -> str:
        wanted = f"<= {self.at_most}" if self.at_least is None else f">= {self.at_least}"
        if self.value is None:
            return f"| {self.what} | not measured | {wanted} |  |"
        met = self.value <= self.at_most if self.at_least is None else self.value >= self.at_least
        return f"| {self.what} | {self.value:.3g} | {wanted} | {'yes' if met else 'NO'} |"


class Results:
    """A benchmark's first table, which is empty if it didn't finish."""

    def __init__(self, path: Path) -> None:
        table = json.loads(path.read_text())["tables"][0] if path.exists() else {"rows": [], "notes": []}
        self.rows = table["rows"]
        self.notes = table["notes"]

    def get(self, name: str, field: str = "median_ms", *, entropy: bool = True) -> float | None:
        """From the first row of that name: the one with entropy, where there are two, unless `entropy` is off."""
        for row in self.rows:
            if row["name"] == name and (entropy or not row["entropy"]):
                return row[field]
        return None

    def fastest_peer(self, *, with_tp: bool) -> float | None:
        times = []
        for row in self.rows:
            is_peer = row["backend"] is None
            if is_peer and row["name"].startswith(WITH_TP) == with_tp:
                times.append(row["median_ms"])
        return min(times, default=None)

    def fastest_liger_head(self) -> float | None:
        """Beating the torch fallback of its tensor-parallel head would prove nothing, so that doesn't count."""
        times = [self.get("Liger head")]
        if not any(note.startswith("Liger TP head ran its torch fallback") for note in self.notes):
            times.append(self.get("Liger TP head"))
        return min(filter(None, times), default=None)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def logits_targets(folder: Path) -> list[Target]:
    logits = Results(folder / "logits.json")
    shard = Results(folder / "shard.json")
    ours = logits.get("megatron-kl, in place")
    share = Results(folder / "logits-alone.json").get("megatron-kl, in place", field="bandwidth_share")
    graph_share = shard.get("megatron-kl, CUDA graph", field="bandwidth_share")
    return [
        Target("score_logits: share of copy bandwidth", share, at_least=0.9),
        Target("Liger's vocab-parallel CE / ours", ratio(logits.get("Liger vocab-parallel CE"), ours), at_least=3),
        Target("Megatron's fused CE / ours", ratio(logits.get("Megatron fused CE"), ours), at_least=7),
        Target(
            "Transformer Engine's CE / ours with entropy", ratio(logits.get("Transformer Engine"), ours), at_least=1
        ),
        Target("the fastest peer with TP / ours", ratio(logits.fastest_peer(with_tp=True), ours), at_least=1),
        Target("ours / the fastest peer without TP", ratio(ours, logits.fastest_peer(with_tp=False)), at_most=1.05),
        Target("tp=8 shard as a graph: share of copy bandwidth", graph_share, at_least=0.75),
        Target("tp=8 shard: launches", shard.get("megatron-kl, in place", field="launches"), at_most=4),
    ]


def hidden_targets(folder: Path) -> list[Target]:
    whole = Results(folder / "hidden.json")
    alone = Results(folder / "hidden-alone.json")
    masked = Results(folder / "hidden-masked.json")
    ours = whole.get("megatron-kl")
    verl = whole.get("verl fused head")
    jsd = Results(folder / "hidden-jsd.json")
    with_loss = whole.get(LOSS_INSIDE, entropy=False)
    liger_loss = whole.get("Liger fused CE, mean loss, no KL")
    liger_jsd = jsd.get("Liger fused JSD, mean loss")
    gemms = "bare GEMMs, all rows"  # the yardstick that both runs share
    whole_cost = ratio(alone.get("megatron-kl"), alone.get(gemms))
    masked_cost = ratio(masked.get("megatron-kl"), masked.get(gemms))
    return [
        Target("score_hidden / three bare GEMMs", whole_cost, at_most=1.1),
        Target("verl's fused head / score_hidden", ratio(verl, ours), at_least=1.2),
        Target("Liger's faster head / score_hidden", ratio(whole.fastest_liger_head(), ours), at_least=1.2),
        Target("Liger's fused CE / loss_from_hidden", ratio(liger_loss, with_loss), at_least=1),
        Target("the JSD: Liger's fused JSD / loss_from_hidden", ratio(liger_jsd, jsd.get(LOSS_INSIDE)), at_least=1),
        Target("half masked / none masked", ratio(masked_cost, whole_cost), at_most=0.55),
        Target("recompute / verl's fused head", ratio(whole.get("megatron-kl, recompute"), verl), at_most=1.1),
    ]


def step_targets(folder: Path) -> list[Target]:
    step = Results(folder / "step.json")
    return [
        Target("a step with the KL / without", step.get("with the KL", field="time_ratio"), at_most=1.38),
        Target("the same with kl_fraction=0.125", step.get("kl_fraction=0.125", field="time_ratio"), at_most=1.08),
    ]


def correctness_target(folder: Path) -> Target:
    """A wrong result makes a speed worthless, whichever job it is in."""
    paths = filter(Path.exists, (folder / f"{job.name}.json" for job in JOBS if job.bench))
    tables = [table for path in paths for table in json.loads(path.read_text())["tables"]]
    verdicts = [row["correct"] for table in tables for row in table["rows"] if "correct" in row and row["backend"]]
    return Target("rows of ours that are wrong", verdicts.count(False) if verdicts else None, at_most=0)


def all_targets(folder: Path) -> list[Target]:
    return [correctness_target(folder), *logits_targets(folder), *hidden_targets(folder), *step_targets(folder)]


def targets_table(folder: Path, *, rehearse: bool) -> str:
    lines = ["| Target | Measured | Wanted | Met |", "|-|-|-|-|"]
    for target in all_targets(folder):
        if rehearse:
            target = dataclasses.replace(target, value=None)
        lines.append(target.as_row())
    return "\n".join(lines)
