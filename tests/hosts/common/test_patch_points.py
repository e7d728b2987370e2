"""Test how a hook takes the place of a host's function, in a host of a few lines."""

import importlib
import sys

import pytest

from megatron_kl.hosts.common.patch_points import Adapter, PatchPoint, PatchPointError

HOST = """
def loss(kl, coef=0.5, *rest, scale=1, **options):
    return kl, coef, rest, scale, options

class Engine:
    def step(self, data):
        return self, data
"""


class Hooks:
    other_engine = None

    def loss(self, original, *, coef):
        return original(coef=2 * coef)

    def step(self, original, engine, *, data):
        return engine, original(self=self.other_engine, data=data + 1)


LOSS = PatchPoint("small_host", "loss", Hooks.loss)
STEP = PatchPoint("small_host", "Engine.step", Hooks.step)


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "small_host.py").write_text(HOST)
    monkeypatch.syspath_prepend(tmp_path)
    adapters = []

    def install(*patch_points, lazy=False):
        adapters.append(Adapter("host", tested=["1.0"], patch_points=patch_points, lazy=lazy))
        adapters[-1].install(Hooks())
        return adapters[-1]

    yield install
    for adapter in adapters:
        adapter.uninstall()
    del sys.modules["small_host"]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_hook_changes_one_argument_however_it_was_passed(install, lazy):
    adapter = install(LOSS, STEP, lazy=lazy)
    adapter.install(Hooks())
    assert ("small_host" in sys.modules) != lazy
    host = importlib.import_module("small_host")
    assert host.loss(1) == (1, 1.0, (), 1, {})
    assert host.loss(coef=3, kl=1) == (1, 6, (), 1, {})
    assert host.loss(1, 3, 4, 5, scale=6, more=7) == (1, 6, (4, 5), 6, {"more": 7})
    engine = host.Engine()
    adapter.hooks.other_engine = other = host.Engine()
    assert engine.step(1) == (engine, (other, 2))

    kept = host.loss
    adapter.uninstall()
    assert host.loss is kept.__wrapped__
    assert kept(1) == (1, 0.5, (), 1, {})
    assert engine.step(1) == (engine, 1)


@pytest.mark.parametrize(
    ("moved", "message"),
    [
        (STEP._replace(name="Worker.step"), "Worker.step doesn't exist"),
        (STEP._replace(hook=Hooks.loss), "Engine.step takes no coef"),
        (STEP._replace(parameters=("epochs",)), "Engine.step takes no epochs"),
    ],
)
def test_nothing_is_patched_if_one_patch_point_does_not_fit(install, moved, message):
    with pytest.raises(PatchPointError, match=message):
        install(LOSS, moved)
    assert not hasattr(sys.modules["small_host"].loss, "__wrapped__")
