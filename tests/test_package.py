"""What the package promises: its imports, its wheel, its compiled kernels and its docs."""

import collections
import re
import runpy
import shutil
import sys
import zipfile

import pytest

from megatron_kl.app import cli
from tests.support.manual import code_blocks, command_lines, run_snippets
from tests.support.ranks import ROOT, on_ranks, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def page_name(page):
    return str(page.relative_to(ROOT))


def python(code, **options):
    return run([sys.executable, "-c", code], **options)


def test_importing_loads_and_patches_nothing_and_help_needs_no_torch():
    code = """if True:
        import contextlib, sys, megatron_kl.app.cli
        with contextlib.suppress(SystemExit):
            megatron_kl.app.cli.main(["train", "--help"])
        assert "torch" not in sys.modules
        import torch
        before = torch.empty, torch.cuda.current_device
        from megatron_kl import *
        import megatron_kl.cpu
        assert before == (torch.empty, torch.cuda.current_device)
        assert not {"megatron", "triton", "transformers"} & set(sys.modules)
        try:
            score_logits(torch.ones(1, 2), torch.tensor([0]), backend="triton")
        except RuntimeError as error:
            print(error)
    """
    output = python(code, env={"TRITON_INTERPRET": None}).stdout
    assert "--kl-penalty-step-lag" in output
    assert "backend='triton' needs CUDA tensors" in output


@pytest.mark.parametrize(("absent", "extra"), [("megatron", "megatron"), ("yaml", "train")])
def test_a_missing_extra_is_named(absent, extra):
    words = ["train", "--config", "examples/quickstart.yaml", "--tp=1", "--pp=1"]
    done = python(
        f"import sys; sys.modules[{absent!r}] = None; from megatron_kl.app.cli import main; main({words})", check=False
    )
    assert (done.returncode, f"'{extra}' extra" in done.stdout, "Traceback" in done.stdout) == (1, True, False)


def _meta_device():
    import torch

    with torch.device("meta"):
        return torch.empty(2).device.type, torch.ones(1, device="cuda").device.type


def test_cpu_mode_keeps_the_meta_device():
    assert on_ranks(1, _meta_device) == [("meta", "cpu")]


def test_cpu_mode_stays_off_beside_a_gpu(monkeypatch):
    import torch

    from megatron_kl import cpu

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    before = torch.empty
    assert (cpu.enable(), torch.empty) == (False, before)


@pytest.mark.slow
def test_the_wheel_is_pure_and_asks_only_for_torch(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    )
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])  # by way of the sdist
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
        data = {"py.typed", "ops/kernels/native_kernels.c", "ops/kernels/native_gathered.c"}
        data |= {f"app/report/templates/{path.name}" for path in (ROOT / "megatron_kl/app/report/templates").iterdir()}
        assert {f"megatron_kl/{name}" for name in data} < set(wheel.namelist())
    assert re.findall(r"^Requires-Dist: ([^;\n]*)$", metadata, re.M) == ["torch"]
    assert "License-Expression: Apache-2.0" in metadata
    assert not re.search(r"^Requires-Dist: apex", metadata, re.M)


@pytest.mark.slow
def test_the_kernels_compile_to_wide_loads_without_spills():
    """.ci/run also compiles them for sm_80 and sm_100, and with a soft cap."""
    table = run([sys.executable, ROOT / "tools" / "inspect_kernels.py", 90]).stdout
    assert table.count("| 128-bit |") == 10 * 2 + 1  # forward and backward of each case, and the JSD's second round


def test_the_reference_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "write_reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/write_reference.py"


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=page_name)
def test_the_docs_python_runs(page, tiny):
    snippets = code_blocks(page.read_text(), "python")
    assert snippets
    for code in snippets:
        assert "assert " in code, f"a snippet shows its result with an assertion:\n{code}"
        on_ranks(1, run_snippets, [code], tiny())


def test_the_docs_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [words for page in PAGES for words in command_lines(page.read_text())]
    assert len(lines) >= 6
    for words in lines:
        assert cli.parse(words)[0] == words[0]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings. It numbers a heading that comes again."""
    headings = re.findall(r"^#+ +(.*)$", prose(page), re.M)
    slugs = collections.Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{number}" if number else slug for slug, count in slugs.items() for number in range(count)}


def test_the_docs_links_anchors_and_paths_exist():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page_name(page)}: {link}")
    for page in PAGES:
        paths = re.findall(r"(?<![\w/])(?:tools|examples|tests|patches)/[\w/.-]*\w", page.read_text())
        broken += [f"{page_name(page)}: {path}" for path in paths if not (ROOT / path).exists()]
    assert not broken, "\n".join(broken)
