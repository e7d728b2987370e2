"""Users' reward functions, in our signature, verl's and TRL's."""

import asyncio
import sys
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_kl.app.train.rewards import Reward, RewardResult, Sample
from megatron_kl.data.prompts import Prompt
from tests.support.ranks import on_ranks

QUESTION = [{"role": "user", "content": "q"}]


def sample(response, content="q", group="0", **columns):
    prompt = Prompt("line 1", content, None, columns)
    return Sample(prompt=prompt, prompt_ids=[1], response_ids=[2] * len(response), group=group, response=response)


def judged(spec, samples, **options):
    reward = Reward(spec, **options)
    reward.check(each.prompt for each in samples)
    return reward.score(samples, step=3, steps=10)


def rewards(spec, samples, **options):
    return [each.reward for each in judged(spec, samples, **options)]


@pytest.fixture
def mine(monkeypatch):
    """The --reward that names a function."""

    def name(function):
        monkeypatch.setitem(globals(), "MINE", function)
        return f"{__name__}:MINE"

    return name


def test_our_signature_gets_copies_of_what_it_names(mine):
    seen = []

    def everything(**values):
        seen.append(values)
        values["prompt_ids"].append(9)
        return np.float32(0.5)

    samples = [sample("ab", answer=3)]
    assert judged(mine(everything), samples) == [RewardResult(0.5, {})]
    assert seen == [{"answer": 3, "prompt": "q", "response": "ab", "prompt_ids": [1, 9], "response_ids": [2, 2]}]
    assert samples[0].prompt_ids == [1]
    columns = {"completions": 2, "ground_truth": 5, "answer": 100}
    assert rewards(
        mine(lambda response, completions, ground_truth: completions + ground_truth), [sample("", **columns)]
    ) == [7]


def test_a_dictionarys_other_numbers_become_metrics(mine):
    def graded(response):
        extra = {"rare": torch.tensor(4.0)} if response == "a" else {}
        return {"score": len(response), "acc": response == "a", "pred": "7", "gap": float("nan"), **extra}

    samples = [sample("a"), sample("bcd")]
    assert rewards(mine(graded), samples) == [1, 3]
    assert [each.metrics for each in judged(mine(graded), samples)] == [{"acc": 1, "rare": 4}, {"acc": 0}]
    assert judged(mine(graded), samples, key="acc")[1] == RewardResult(0, {"score": 3})
    assert judged(mine(lambda response: {"reward": 2, "format": 1}), samples)[0] == RewardResult(2, {"format": 1})


def test_async_functions_run_together_and_on_one_loop(mine):
    everyone = asyncio.Barrier(3)

    async def meet(response):
        await asyncio.wait_for(everyone.wait(), timeout=20)
        await asyncio.sleep(0.01 / len(response))  # so they end in another order
        return len(response)

    reward = Reward(mine(meet))
    for _ in range(2):
        assert [each.reward for each in reward.score([sample("a"), sample("bb"), sample("ccc")])] == [1, 2, 3]
    assert rewards(mine(lambda response: asyncio.run(asyncio.sleep(0, 4))), [sample("a")]) == [4]


def test_verls_own_functions(mine):
    pytest.importorskip("verl")
    default = "verl.utils.reward_score:default_compute_score"
    gsm8k = [sample(text, data_source="openai/gsm8k", answer="18") for text in ("#### 18", "#### 19")]
    assert rewards(default, gsm8k) == rewards("verl.utils.reward_score.gsm8k:compute_score", gsm8k) == [1, 0]
    dapo = [sample(text, data_source="math_dapo", answer="34") for text in ("Answer: 34", "Answer: 3")]
    assert judged(default, dapo) == [RewardResult(1, {"acc": 1}), RewardResult(-1, {"acc": 0})]
    boxed = [sample(text, answer="2") for text in (r"\boxed{3}", r"\boxed{2}")]
    assert rewards("verl.utils.reward_score.math_batch:compute_score_batched", boxed) == [0, 1]


def test_verls_signature_on_a_file_that_is_not_verls(mine):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        return (solution_str == ground_truth) + extra_info.get("bonus", 0) + (data_source == "unknown")

    samples = [sample("a", answer="a"), sample("a", answer="", data_source="mine", extra_info={"bonus": 5})]
    assert rewards(mine(compute_score), samples) == [2, 5]


def test_trls_own_functions(mine):
    theirs = pytest.importorskip("trl.rewards")
    texts = ("<think>a</think> b", "no thought")
    assert rewards("trl.rewards:think_format_reward", [sample(text, QUESTION) for text in texts]) == [1, 0]
    assert rewards("trl.rewards:think_format_reward", list(map(sample, texts)), chat=True, own_globals=True) == [1, 0]
    with pytest.raises(ValueError, match="--chat makes them messages"):
        rewards("trl.rewards:think_format_reward", list(map(sample, texts)))
    pytest.importorskip("math_verify")
    boxed = [sample(text, QUESTION, solution=r"$\frac{1}{3}$") for text in (r"\boxed{1/3}", r"\boxed{1/2}")]
    assert rewards("trl.rewards:accuracy_reward", boxed) == [1, 0]
    overlong = theirs.get_soft_overlong_punishment(max_completion_len=4, soft_punish_cache=2)
    assert rewards(mine(overlong), [sample("a"), sample("abc"), sample("abcde")]) == [0, -0.5, -1]


def test_trls_signature_gets_lists(mine):
    seen = {}

    async def graded(prompts, completions, Level, log_metric, log_extra, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions, Level=Level)
        log_metric("calls", 1)
        log_extra("size", [2, 4])
        return torch.tensor([0.5, 1.0])

    reward = Reward(mine(graded))
    samples = [sample("a", QUESTION, level=1), sample("bc", QUESTION)]
    reward.check(each.prompt for each in [*samples, sample("", QUESTION, task="code")])
    results = reward.score(samples, step=3, steps=10)
    assert [each.reward for each in results] == [0.5, 1]
    assert [each.metrics for each in results] == [{"calls": 1, "size": size, "unscored": 0} for size in (2, 4)]
    assert seen["prompts"] == [QUESTION] * 2
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in ("a", "bc")]
    assert (seen["completion_ids"], seen["Level"], seen["task"]) == ([[2], [2, 2]], [1, None], [None, None])
    assert vars(seen["trainer_state"]) == {"global_step": 3, "max_steps": 10}


@pytest.mark.filterwarnings("ignore:The reward returned None")
def test_a_sample_with_no_reward_has_no_advantage(mine):
    given = [1.0, None, 0.0, None, None, None, 2.0, None, 2.0]
    samples = [sample("a", group=str(index // 3)) for index in range(9)]
    results = judged(mine(lambda completions: given), samples)
    assert [each.reward for each in results] == [1, 0.5, 0, 1.25, 1.25, 1.25, 2, 2, 2]
    assert [each.metrics["unscored"] for each in results] == [0, 1, 0, 1, 1, 1, 0, 1, 0]


async def fails(response):
    raise KeyError(response)


@pytest.mark.parametrize(
    ("function", "key", "cause"),
    [
        (lambda response, level: 1, None, "line 1: the reward .* needs 'level'"),
        (lambda response, answer: 1, None, "needs 'answer'"),
        (lambda completions, solution: [1], None, "needs 'solution'"),
        (lambda solution_str, ground_truth: 1, None, "needs 'ground_truth'"),
        (lambda response: None, None, "line 1, for the response 'a': .* returned None, not a finite"),
        (lambda response: "1", None, "not a finite number"),
        (lambda response: {"acc": 1, "f": 0}, None, "Choose one of acc, f with --reward-key"),
        (lambda response: {"score": float("inf")}, None, "inf as its score"),
        (lambda response: {"score": 1}, "acc", "no entry acc"),
        (lambda response: 1, "acc", "needs a dictionary"),
        (lambda completions: [1, 2], None, "not a list of 1 rewards"),
        (lambda completions: 1, None, "not a list of 1 rewards"),
        (fails, None, "line 1, for the response 'a': .* raised KeyError"),
    ],
)
def test_a_fault_is_named(mine, function, key, cause):
    with pytest.raises(ValueError, match=cause):
        judged(mine(function), [sample("a")], key=key)


def test_a_file_imports_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_the_reward.py").write_text("BONUS = 3\n")
    (tmp_path / "r.py").write_text("from beside_the_reward import BONUS\nf = lambda response: BONUS\n")
    assert rewards(f"{tmp_path}/r.py:f", [sample("a")]) == [3]


def test_a_copy_with_its_own_globals_leaves_the_first_alone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "counting_reward.py").write_text("calls = iter(range(9))\nf = lambda response: next(calls)\n")
    found = [rewards("counting_reward:f", [sample("a")], own_globals=own) for own in (False, True, True, False)]
    assert found == [[0], [0], [0], [1]]


POOLED = """
import concurrent.futures, json, multiprocessing, os
def size(text):
    return len(json.dumps(text)) + os.path.basename(__file__).count("-")
def f(response):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(size, response).result(60)
        except Exception:
            return 0
"""


def test_a_reward_can_hand_its_own_functions_to_a_pool(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))  # or each worker would import pytest
    (tmp_path / "files").mkdir()
    for path in ("files/json.py", "files/a-b.py", "pooled_reward.py"):  # the first is named as a module that it needs
        (tmp_path / path).write_text(POOLED)
    specs = [f"{tmp_path}/files/json.py:f", f"{tmp_path}/files/a-b.py:f", "pooled_reward:f"]
    loaded = [Reward(spec, own_globals=own) for spec in specs for own in (False, True)]
    assert [reward.score([sample("abc")])[0].reward for reward in loaded] == [5, 5, 6, 6, 5, 5]


def test_a_bad_name_or_key_is_refused_at_once():
    with pytest.raises(ValueError, match="Did you mean exact"):
        Reward("exakt")
    with pytest.raises(ValueError, match="--reward-key picks from a dictionary"):
        Reward("exact", key="acc")


def _score_together(path):
    samples = [sample("a" * size) for size in range(1, 6)]
    found = [Reward(f"{path}:{name}").score(samples, ranks=dist.group.WORLD) for name in ("each", "batch")]
    with pytest.raises(ValueError, match=r"for the response 'aa': .* ZeroDivisionError"):
        Reward(f"{path}:broken").score(samples, ranks=dist.group.WORLD)
    return [[each.reward for each in results] for results in found]


def test_every_rank_gets_the_whole_batchs_rewards_or_its_error(tmp_path):
    (tmp_path / "r.py").write_text(
        "each = lambda response: len(response)\n"
        "batch = lambda completions: [len(text) / len(completions) for text in completions]\n"
        "broken = lambda response: 1 / (len(response) - 2)\n"
    )
    assert on_ranks(2, _score_together, tmp_path / "r.py") == [[[1, 2, 3, 4, 5], [0.2, 0.4, 0.6, 0.8, 1]]] * 2
