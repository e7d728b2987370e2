"""Test the file of kl_domains."""

import pytest

from megatron_kl.hosts.common.domain_file import read_domain_file
from megatron_kl.hosts.common.settings import check_coefficient, refuse_domains
from megatron_kl.settings import HostSettings
from tests.support.ranks import ROOT


def test_values_are_read_as_flags_are(tmp_path):
    path = tmp_path / "domains.yaml"
    path.write_text("a: {sources: [no, 7], kl_coef: 1e-3, kl_target: null}\nb:\nno_kl: c\n")
    found = read_domain_file(str(path))
    assert found.settings == {"a": {"kl_coef": 0.001, "kl_target": None}, "b": {}}
    assert found.domain_ids(["b", 7, "c", "no"], column="source") == [1, 0, -1, 0]


def test_the_example_is_valid():
    settings = HostSettings(kl_domains=str(ROOT / "examples/hosts/domains.yaml"))
    check_coefficient(settings, host_coef=0.0, host_option="kl_loss_coef")
    with pytest.raises(ValueError, match="Megatron-LM gives its samples none"):
        refuse_domains(settings, "Megatron-LM")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "can't be read"),
        ("a: [", "can't be read"),
        ("", "has no domain"),
        ("no_kl: [a]", "has no domain"),
        ("- a", "must hold lines of the form key: value"),
        ("a: 0.1", "a must hold lines"),
        ("a: {ref_checkpoint: }", "ref_checkpoint is empty"),
        ("a: {ref_checkpoint: ''}", "ref_checkpoint is empty"),
        ("a: {sources: []}", "sources is empty"),
        ("a:\na:", "has a key twice"),
        ("a: {kl_cof: 1}", "unknown key 'kl_cof'.*kl_coef"),
        ("a: {kl_coef: much}", "expected a number"),
        ("a: {sources: {b: c}}", "expected a value, or a list"),
        ("a:\nb: {sources: [a]}", "'a' is named twice"),
        ("a:\nno_kl: [a]", "'a' is named twice"),
        ("a: {kl_coef: 0, kl_target: 0.1}", "domain a: an adaptive kl_coef"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    path = tmp_path / "domains.yaml"
    if text is not None:
        path.write_text(text)
    with pytest.raises(ValueError, match=message):
        check_coefficient(HostSettings(kl_domains=str(path)), host_coef=0.1, host_option="kl_loss_coef")
