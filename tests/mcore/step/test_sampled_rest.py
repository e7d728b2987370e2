"""`kl_rest="sampled"` in KLRegularizer. tests/app/train/test_sampled_rest.py has whole runs, in other layouts."""

import math
import warnings

import pytest
import torch.distributed as dist

from megatron_kl import KLRegularizer
from tests.support.loops import Loop
from tests.support.models import VOCAB, distributions, load
from tests.support.ranks import on_ranks

TEMPERATURE = 0.8
SETTINGS = {"kl_rest": "sampled", "ref_precomputed": True, "temperature": TEMPERATURE, "vocab_size": VOCAB}
PROMPT = {"prompt_ids": [5, 9, 4], "response_ids": [0]}
TOKENS = 12  # the vocabulary where every label is enumerated
K = 4
FIELDS = ("loss_mask", "ref_top_ids", "ref_top_logprobs", "ref_logprobs", "sampler_logprobs")


def _next_token(model):
    return distributions(model, PROMPT, TEMPERATURE)[0, :TOKENS].log_softmax(0)


def _each_response(teacher, sampler):
    """Return a rollout for each token that may follow the prompt."""
    top = teacher.topk(K)
    shared = {
        **PROMPT,
        "loss_mask": [1],
        "ref_top_ids": [top.indices.tolist()],
        "ref_top_logprobs": [top.values.tolist()],
    }
    return [
        {**shared, "response_ids": [y], "ref_logprobs": [teacher[y].item()], "sampler_logprobs": [sampler[y].item()]}
        for y in range(TOKENS)
    ]


def _enumerated(start, moved, teacher, sampler):
    """The second epoch runs on other weights than the first, and the sampler had yet others."""
    teacher, sampler = (_next_token(load(folder)).detach() for folder in (teacher, sampler))
    # Each label is weighted by its chance. As many tokens again have no KL, and nothing from the teacher.
    rows = _each_response(teacher, sampler)
    unknown = {"domain": [-1], "ref_logprobs": [math.nan], "ref_top_ids": [[-1] * K]}
    rows = [each for row in rows for each in ({**row, "domain": [0]}, {**row, **unknown})]
    loop = Loop(start, rows, {"tp": 2})
    settings = {**SETTINGS, "vocab_size": TOKENS, "kl_coef": len(rows), "recompute_old_logprobs": True}
    kl = KLRegularizer(loop.model, **settings, domains={"all": {}})

    def forward_step(data, model):
        batch = next(data)
        keywords = {"domain_ids": batch.pop("domain").long(), "kl_weights": batch["sampler_logprobs"].exp()}
        return model(**batch, **keywords), lambda output: (0 * output.sum(), {})

    (minibatch,) = kl.prepare(**{**loop.arguments(None, (*FIELDS, "domain")), "forward_step_func": forward_step})
    values = []
    for folder in (start, moved):
        loop.load(folder)
        loop.optimizer.zero_grad()
        kl.train(minibatch)
        policy = load(folder)
        p = _next_token(policy)
        exact = (p.exp() * (p - teacher)).sum()
        exact.backward()
        loop.check_grads(policy)
        values.append(exact.item())
    assert kl.step()["kl/loss"] == pytest.approx(sum(values) / 2, rel=1e-5)


def test_over_every_label_the_value_and_the_gradient_are_the_exact_kls(tiny):
    folders = [tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.02, 0.2, -0.05)]
    on_ranks(2, _enumerated, *folders)


def _appended(rows, *, filler):
    """Add a column, with the label where the top k lack it."""
    result = []
    for row in rows:
        (label,), (ids,), (logprobs,) = row["response_ids"], row["ref_top_ids"], row["ref_top_logprobs"]
        extra = filler(label) if label in ids else label
        result.append({**row, "ref_top_ids": [[extra, *ids]], "ref_top_logprobs": [row["ref_logprobs"] + logprobs]})
    return result


def _refusals(folder, other):
    teacher = _next_token(load(other)).detach()
    rows = [row for row in _each_response(teacher, teacher) for _ in range(2)]
    loop = Loop(folder, rows)
    good = loop.rows

    for settings, message in [
        ({"kl_estimator": "forward"}, "reverse KL"),
        ({"kl_estimator": "k3+"}, "reverse KL"),
        ({"kl_placement": "advantage"}, "needs the KL in the loss"),
        ({"kl_placement": "reward"}, "needs the KL in the loss"),
        ({"kl_off_policy_ratio": False}, "ratio to the sampler"),
        ({"ref_precomputed": False}, "this reference has weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            KLRegularizer(loop.model, **{**SETTINGS, **settings})

    kl = KLRegularizer(loop.model, **SETTINGS)
    for rows, fields, message in [
        (good, FIELDS[:-1], "pass sampler_logprobs="),
        (good, (*FIELDS[:3], FIELDS[4]), "pass ref_logprobs="),
        (good, (FIELDS[0], *FIELDS[3:]), "pass ref_top_ids="),
        ([{**row, "keep_ids": [[]]} for row in good], (*FIELDS, "keep_ids"), "keep sets"),
        ([{**row, "ref_logprobs": [-9999.0]} for row in good], FIELDS, "ref_logprobs holds -9999"),
        ([{**row, "ref_logprobs": [0.0]} for row in good], FIELDS, "one teacher's"),
        (_appended(good, filler=lambda label: -1), FIELDS, "appended the sampled token"),
        (_appended(good, filler=lambda label: label), FIELDS, "appended the sampled token"),
    ]:
        loop.rows = rows if dist.get_rank() == 1 or fields != FIELDS else good  # one rank's bad values stop both
        for call in (kl.forward_backward, kl.evaluate):
            with pytest.raises((ValueError, RuntimeError), match=message):
                call(**loop.arguments(None, fields))

    # Lists of unequal lengths are fine, and so is an empty one.
    loop.rows = [{**row, "ref_top_ids": [[-1] * n + row["ref_top_ids"][0][n:]]} for n, row in enumerate(good[: K + 1])]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*padding")
        assert kl.evaluate(**loop.arguments(None, FIELDS))["kl/mean"] > 0


def test_what_would_be_biased_is_refused_on_every_rank(tiny):
    on_ranks(2, _refusals, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.2)))
