"""The choice of a back end by its devices and abilities."""

import dataclasses
import typing

import pytest
import torch

from megatron_kl import score_logits
from megatron_kl.ops.kernels import registry
from megatron_kl.ops.kernels.registry import check_backend_loads, choose_backend
from megatron_kl.settings import KLSettings


def test_auto_chooses_by_the_device():
    chosen = [choose_backend("auto", torch.device(device)).name for device in ("cuda", "cpu", "mps")]
    assert chosen == ["triton", "native", "torch"]
    with pytest.raises(RuntimeError, match="backend='native' needs CPU tensors, got cuda ones"):
        choose_backend("native", torch.device("cuda"))


def test_auto_passes_over_a_back_end_that_lacks_a_statistic(monkeypatch):
    loads = []
    plain = registry.BACKENDS[-1]
    narrow = dataclasses.replace(
        plain,
        name="narrow",
        statistics=frozenset({"maximum", "total", "target"}),
        load=lambda: loads.append("narrow") or plain.load(),
    )
    monkeypatch.setattr(registry, "BACKENDS", [narrow, plain])
    arguments = (torch.zeros(1, 2), torch.tensor([0]))
    score_logits(*arguments, entropy=True)
    assert not loads
    score_logits(*arguments)
    assert loads
    with pytest.raises(RuntimeError, match="backend='narrow' doesn't compute moment"):
        score_logits(*arguments, entropy=True, backend="narrow")


def test_an_old_triton_is_passed_over_or_named(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.4.0+gitc817b9b6")
    with pytest.warns(UserWarning, match=r"Triton 3\.5 or later, not 3\.4"):
        assert choose_backend("auto", torch.device("cuda")).name == "torch"
    with pytest.raises(ImportError, match=r"Triton 3\.5 or later"):
        check_backend_loads("kl_backend", "triton")


def test_the_setting_offers_every_back_end():
    offered = typing.get_args(typing.get_type_hints(KLSettings)["kl_backend"])
    assert offered == ("auto", *(backend.name for backend in registry.BACKENDS))
