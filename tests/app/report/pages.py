"""Write a report, and read it back as a browser would."""

import html.parser
import json

from megatron_kl.app import cli


class Page(html.parser.HTMLParser):
    """`text` leaves the style sheet out. `rows` has the cells of every table."""

    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.rows = []
        self.text = ""
        self._inside = None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag == "td":
            self.rows[-1].append("")
        if tag in ("td", "style"):
            self._inside = tag

    def handle_endtag(self, tag):
        if tag == self._inside:
            self._inside = None

    def handle_data(self, data):
        if self._inside == "td":
            self.rows[-1][-1] += data
        if self._inside != "style":
            self.text += data

    @property
    def charts(self):
        return [attributes["alt"] for tag, attributes in self.tags if tag == "img"]

    @property
    def shades(self):
        """The opacity behind each shaded token."""
        tokens = [attributes for _, attributes in self.tags if {"title", "style"} <= attributes.keys()]
        return [float(token["style"].split("/")[1].rstrip(")")) for token in tokens]

    def row(self, first):
        return next(cells[1:] for cells in self.rows if cells[:1] == [first])

    def has_in_order(self, *texts):
        places = [self.text.index(text) for text in texts]
        return places == sorted(places)


def report(folder, *arguments):
    cli.main(["report", *map(str, arguments), "--output", str(folder / "report.html")])
    return Page((folder / "report.html").read_text("utf-8"))


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_run(folder, steps=2, config=None, **metrics):
    """A metric is a list, with a value for each step, or one value for all. "__" in its name stands for "/"."""
    columns = {name.replace("__", "/"): v if isinstance(v, list) else [v] * steps for name, v in metrics.items()}
    rows = [{"step": step, **{name: values[step] for name, values in columns.items()}} for step in range(steps)]
    write_lines(folder / "metrics.jsonl", rows)
    if config:
        (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def scored(tokens, kl, **fields):
    """A line of a score file."""
    size = len(tokens)
    numbers = {"policy_logprobs": [-1] * size, "ref_logprobs": [-2] * size, "kl": kl}
    return {"response_ids": list(range(size)), "response_tokens": tokens, **numbers, **fields}
