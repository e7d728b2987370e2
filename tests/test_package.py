"""What the package promises: its imports, its wheel, its compiled kernels and its docs."""

import re
import runpy
import shlex
import shutil
import sys
import zipfile

import pytest

from megatron_kl.app import cli
from tests.support.ranks import ROOT, on_ranks, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPETS = [
    (page.name, code) for page in PAGES for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
]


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


def test_the_wheel_is_pure_and_asks_only_for_torch(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    )
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])  # by way of the sdist
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
        data = {"py.typed", "ops/kernels/native_kernels.c"}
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


def _run_snippet(code):
    exec(code, {"__name__": "snippet"})


@pytest.mark.parametrize(("page", "code"), SNIPPETS, ids=[page for page, _ in SNIPPETS])
def test_the_docs_python_runs(page, code, tiny, tmp_path):
    assert "assert " in code, "a snippet shows its result with an assertion"
    on_ranks(
        1,
        _snippet_in_a_loop if "KLRegularizer(" in code else _run_snippet,
        code,
        *[tiny(), tmp_path] * ("KLRegularizer(" in code),
    )


def _snippet_in_a_loop(code, folder, scratch):
    """The docs leave a user's own model, optimizer and data to the reader."""
    import torch

    from tests.support.loops import Loop, lm_loss
    from tests.support.models import make_rollouts

    loop = Loop(folder, make_rollouts())
    given = loop.arguments(lm_loss)
    batches = [{**batch, "advantages": torch.ones(2, 1)} for batch in given["data_iterator"][0]]
    names = {
        "model": loop.model,
        "optimizer": loop.optimizer.megatron,
        "folder": str(scratch),
        "data": iter(batches * 9),
    }

    def forward_step(data, model):
        return given["forward_step_func"](
            ({k: v for k, v in batch.items() if k != "advantages"} for batch in data), model
        )

    exec(code, {**names, "forward_step": forward_step, "shapes": {"seq_length": 1, "micro_batch_size": 1}})


def test_the_docs_commands_parse_and_their_links_and_paths_exist():
    commands = 0
    for page in PAGES:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(
            r"(?:^megatron-kl|-m megatron_kl) +((?:train|score|bench|report|doctor).*)$", text, re.M
        ):
            cli.parse(shlex.split(line, comments=True))
            commands += 1
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
        for path in re.findall(r"(?<![\w/])(?:tools|examples|tests|patches)/[\w/.-]*\w", text):
            assert (ROOT / path).exists(), f"{page.name}: {path}"
    assert commands >= 6
