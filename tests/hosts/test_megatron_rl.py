"""Test Megatron RL's train_rl.py, from the checkouts in MEGATRON_LM_CHECKOUTS."""

import tempfile
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from tests.hosts import support
from tests.hosts.support import ON_A_CPU, TINY_GPT, checkouts, column, environment, logged
from tests.hosts.test_megatron_lm import check_resume
from tests.support.ranks import run, torchrun_command

RL = """--perform-rl-step --grpo-prompts-per-step 2 --grpo-group-size 2 --grpo-iterations 1 --grpo-kl-beta 0.5
    --rl-skip-bos-token --tensor-model-parallel-size 2 --calculate-per-token-loss""".split()  # noqa: SIM905
PACKED = "--rl-use-sequence-packing"
trees = pytest.mark.parametrize("tree", checkouts("MEGATRON_LM_CHECKOUTS"))


def launch(tree, mode, *words):
    return logged(output_of(tree, mode, *words))


def output_of(tree, mode, *words):
    vocabulary = tokenizers.models.WordLevel({f"<{index}>": index for index in range(support.VOCAB)}, "<0>")
    special = {"pad_token": "<62>", "eos_token": "<60>", "bos_token": "<61>"}
    with tempfile.TemporaryDirectory() as folder:
        PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(vocabulary), **special).save_pretrained(folder)
        words = [
            *ON_A_CPU,
            *TINY_GPT,
            *RL,
            "--tokenizer-type",
            "HuggingFaceTokenizer",
            "--tokenizer-model",
            folder,
            *words,
        ]
        command = torchrun_command(2, Path(__file__).with_name("rl_driver.py"), tree, mode, *words)
        return run(command, env=environment(tree), timeout=400).stdout


@trees
def test_the_same_values_and_gradients_packed_at_tp2(tree):
    stock, ours = (launch(tree, mode, "--train-iters", 3, PACKED) for mode in ("stock", "adapter"))
    assert stock[-1]["rl/kl_term"] > 1e-3
    for name in ("lm loss", "rl/kl_term", "rl/entropy_term", "grad norm"):
        assert column(ours, name) == pytest.approx(
            column(stock, name), rel=2e-4, abs=1e-3 if name == "grad norm" else 1e-6
        )
    assert column(ours, "kl/mean") == pytest.approx(column(stock, "rl/kl_term"), rel=2e-4, abs=1e-6)


@trees
@pytest.mark.parametrize("layout", [[PACKED], ["--pipeline-model-parallel-size", 2]], ids=["packed_dp2", "rows_pp2"])
def test_a_fraction_saves_passes_and_trains_as_a_masked_kl_would(tree, layout):
    words = ["--train-iters", 6, "--tensor-model-parallel-size", 1, *layout]
    words += ["--grpo-prompts-per-step", 12, "--global-batch-size", 12, "--grpo-iterations", 2]
    outputs = [output_of(tree, "masked", *words), output_of(tree, "adapter", *words, "--kl-fraction", 0.3)]
    masked, ours = map(logged, outputs)
    assert min(column(masked, "rl/kl_term")[1:]) > 1e-3
    for name in ("lm loss", "rl/kl_term", "grad norm"):
        assert column(ours, name) == pytest.approx(
            column(masked, name), rel=2e-3, abs=1e-3 if name == "grad norm" else 1e-5
        )
    on_all, on_shares = (output.count("a scoring pass") for output in outputs)
    assert on_all / 2 < on_shares < on_all  # half of the stock trainer's passes are the old policy's


@trees
def test_the_exact_kl_a_temperature_and_a_resume(tree, tmp_path):
    settings = ["--kl-estimator", "full", "--rl-default-temperature", 0.5]
    whole = check_resume(lambda *words: launch(tree, "adapter", *words, *settings), tmp_path)
    assert column(whole, "rl/kl_term") == pytest.approx(column(whole, "kl/mean"), rel=1e-4)
    assert column(whole, "rl/pi_over_pi_old") == pytest.approx([1] * 6, abs=1e-5)  # one temperature in every pass


@trees
def test_a_fraction_of_the_exact_kl_and_a_resume(tree, tmp_path):
    settings = ["--kl-estimator", "full", "--kl-fraction", 0.5]
    check_resume(lambda *words: launch(tree, "adapter", *words, *settings), tmp_path)


@trees
def test_the_jsd_and_its_beta(tree):
    def second_step(*words):
        return launch(tree, "adapter", "--train-iters", 2, "--kl-estimator", *words)[1]

    forward, at_0 = second_step("forward"), second_step("jsd", "--kl-jsd-beta", 0)
    assert forward["kl/mean"] > 1e-3
    for name in ("lm loss", "kl/mean", "grad norm"):
        assert at_0[name] == pytest.approx(forward[name], rel=1e-4)


@trees
def test_dropout_is_refused(tree):
    with pytest.raises(AssertionError, match="it would count as divergence"):
        launch(tree, "adapter", "--train-iters", 1, "--hidden-dropout", 0.1, "--kl-estimator", "full")


@trees
def test_with_two_steps_a_batch_the_console_shows_the_batchs_kl(tree):
    def means(interval):
        words = ["--train-iters", 6, "--global-batch-size", 2, "--kl-estimator", "k3+", "--log-interval", interval]
        return column(launch(tree, "adapter", *words), "kl/mean")

    each_step = means(1)
    assert each_step[-1] > 1e-3
    assert means(2)[-2:] == pytest.approx(each_step[3::2], rel=1e-5)


@trees
def test_a_resume_in_the_checkpoint_format_of_its_readme(tree, tmp_path):
    settings = ["--ckpt-format", "torch", "--kl-estimator", "k3+"]
    check_resume(lambda *words: launch(tree, "adapter", *words, *settings), tmp_path)
    assert (tmp_path / "iter_0000003" / "megatron_kl").is_dir()


@trees
@support.measuring
def test_measure(tree):
    assert launch(tree, "adapter", "--train-iters", 1, PACKED)
