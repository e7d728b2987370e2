"""KLRegularizer in a user's own loop, on the real Megatron."""

import contextlib
import itertools
import re

import pytest
import torch
import torch.distributed as dist

from megatron_kl import KLRegularizer
from tests.support.loops import Loop, lm_loss, zero_loss
from tests.support.models import VOCAB, load, logprobs, make_rollouts
from tests.support.ranks import OLD_MEGATRON, on_ranks, run, torchrun_command

ROWS = make_rollouts()


def _loss_forms(folder, other, layout):
    oracle, reference = load(folder), load(other)
    gaps = [
        (logprobs(oracle, row) - logprobs(reference, row).detach())[torch.tensor(row["loss_mask"]).bool()]
        for row in ROWS
    ]
    (0.3 * torch.cat(gaps).square().mean() / 2).backward()
    for per_token, loss_func in itertools.product((False, True), (zero_loss, lambda _, output: (0 * output.sum(), {}))):
        loop = Loop(folder, ROWS, layout, calculate_per_token_loss=per_token)
        kl = KLRegularizer(loop.model, kl_coef=0.3, kl_estimator="k3+", vocab_size=VOCAB, ref_checkpoint=other)
        kl.forward_backward(**loop.arguments(loss_func))
        loop.check_grads(oracle)


@pytest.mark.parametrize(("ranks", "layout"), [(4, {"cp": 2}), (4, {"tp": 2, "pp": 2, "vpp": 2})], ids=str)
def test_the_kls_gradient_is_the_same_for_both_loss_forms_and_both_scalings(tiny, ranks, layout):
    tied = {"tie_word_embeddings": True}
    on_ranks(ranks, _loss_forms, tiny(**tied), tiny(drift=0.02, **tied), layout)


def _seen_by_the_loss(loop, kl, **arguments):
    """One step. Returns the reference's logprobs for each of this rank's rows, on the last stage."""
    from megatron_kl.app.model.batches import responses

    seen, examples = [], iter(loop.examples())

    def loss_func(mask, output):
        seen.extend(responses(kl.current.ref_logprobs, kl.current.sequences, next(examples), loop.layout))
        return zero_loss(mask, output)

    before = [p.clone() for chunk in loop.model for p in chunk.parameters()]
    kl.forward_backward(**loop.arguments(loss_func, **arguments))
    assert all(map(torch.equal, before, (p for chunk in loop.model for p in chunk.parameters())))
    kl.step()
    return seen


def _check_reference(loop, seen, model):
    assert len(seen) == len(loop.rows) * (loop.chunks.last is not None)
    for got, row in zip(seen, loop.rows, strict=False):
        torch.testing.assert_close(
            got.double(), logprobs(model, row) * torch.tensor(row["loss_mask"]), atol=2e-5, rtol=0
        )


def _reference_modes(steps, other, scratch):
    from megatron.core import dist_checkpointing

    from megatron_kl.app.model.build import build_model

    loop, models = Loop(steps[0], ROWS, {"pp": 2}), [load(folder) for folder in steps]
    averages = [load(steps[0]) for _ in steps]
    for step in range(1, len(steps)):
        pairs = zip(averages[step - 1].parameters(), models[step].parameters(), strict=True)
        for mean, (before, now) in zip(averages[step].parameters(), pairs, strict=True):
            mean.data = 0.75 * before.data + 0.25 * now.data
    loop.load(steps[3])
    dist_checkpointing.save(loop.chunks.models[0].sharded_state_dict(), str(scratch))

    @contextlib.contextmanager
    def adapters_off():
        loop.load(steps[1])
        yield
        loop.load(folder)

    for settings, expected in [
        ({}, [models[0]] * 5),
        ({"kl_penalty_step_lag": 2, "kl_snapshot_dir": str(scratch / "maps")}, [models[i] for i in (0, 0, 0, 1, 2)]),
        ({"kl_ref_step": 2}, [models[i] for i in (0, 0, 2, 2, 2)]),
        ({"kl_ref_reset_interval": 2}, [models[i] for i in (0, 0, 2, 2, 4)]),
        ({"kl_ref_ema_decay": 0.75}, averages),
        ({"ref_checkpoint": steps[2]}, [models[2]] * 2),
        ({"ref_checkpoint": scratch}, [models[3]] * 2),
        ({"ref_model": build_model(other, loop.layout)}, [load(other)] * 2),
        ({"ref_context": adapters_off}, [models[1]] * 3),
    ]:
        sampled, exact = (
            KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator=name, **settings) for name in ("k3", "full")
        )
        for folder, policy, model in zip(steps, models, expected, strict=False):
            loop.load(folder)
            _check_reference(loop, _seen_by_the_loss(loop, sampled), model)
            exact.forward_backward(**loop.arguments())
            assert exact.step()["kl/mean"] == pytest.approx(_exact_kl(policy, model), rel=1e-3, abs=1e-6)

    for row in loop.rows:
        row["ref_logprobs"] = logprobs(models[1], row).tolist()
    kl = KLRegularizer(loop.model, vocab_size=VOCAB, kl_estimator="k3+", ref_precomputed=True)
    _check_reference(loop, _seen_by_the_loss(loop, kl, fields=("loss_mask", "ref_logprobs")), models[1])


@torch.no_grad()
def _exact_kl(policy, reference):
    from tests.support.models import distributions

    pairs = [
        (distributions(policy, row), distributions(reference, row), torch.tensor(row["loss_mask"]).bool())
        for row in ROWS
    ]
    return torch.cat([(p.exp() * (p - q)).sum(-1)[mask] for p, q, mask in pairs]).mean().item()


@pytest.mark.slow(both_versions=True)
def test_each_reference_mode_gives_the_logprobs_of_the_expected_weights(tiny, tmp_path):
    steps = [tiny(drift=0.02 * step, num_hidden_layers=2) for step in range(5)]
    on_ranks(4, _reference_modes, steps, tiny("qwen3", hidden_size=16), tmp_path)


def _forward_passes(folder):
    rows = make_rollouts(4, sampler=load(folder))
    loop, passes = Loop(folder, [{**row, "sampler_logprobs": row["logprobs"]} for row in rows]), []
    loop.chunks.models[0].decoder.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    for settings, optimizer_steps, sampler, without_gradient in [
        ({"kl_coef": 0}, [2], False, 0),
        ({"kl_coef": 0, "kl_log_always": True}, [2], False, 2),
        ({"recompute_old_logprobs": True}, [2], True, 2),
        ({"kl_coef": 0}, [1, 1], True, 0),
        ({"kl_coef": 0, "recompute_old_logprobs": True}, [1, 1], True, 1),
        ({"kl_placement": "advantage", "kl_source": "sampler"}, [2], True, 2),
        ({"kl_placement": "advantage"}, [2], False, 4),
    ]:
        kl = KLRegularizer(loop.model, **settings)

        def loss_func(mask, output, kl=kl):
            return zero_loss(mask, kl.current.penalize_advantages(output))

        for _ in range(2):
            passes.clear()
            arguments = loop.arguments(loss_func, ("loss_mask", "sampler_logprobs")[: 1 + sampler])
            for minibatch in kl.prepare(**{**arguments, "num_microbatches": optimizer_steps}):
                kl.train(minibatch)
            metrics = kl.step()
        assert (passes.count(False), passes.count(True)) == (without_gradient, 2), settings
        assert (metrics["kl/mean"] is None) == (settings.get("kl_coef") == 0 and "kl_log_always" not in settings)


def test_no_pass_runs_whose_result_is_known_or_unused(tiny):
    on_ranks(1, _forward_passes, tiny())


def _metrics(folder, other):
    rows = make_rollouts(sampler=load(other))
    loop = Loop(folder, [{**row, "sampler_logprobs": row["logprobs"]} for row in rows], {"tp": 2})
    settings = {"recompute_old_logprobs": True, "importance_sampling": "token-truncate", "importance_threshold": 1.5}
    kl = KLRegularizer(
        loop.model, vocab_size=VOCAB, kl_ref_reset_interval=1, kl_log_initial=True, kl_target=0.1, **settings
    )
    for weights in (other, folder):
        loop.load(weights)
        kl.forward_backward(**loop.arguments(fields=("loss_mask", "sampler_logprobs")))
        metrics = kl.step()
    mask = torch.tensor([flag for row in rows for flag in row["loss_mask"]]).bool()
    now, first = (
        torch.cat([logprobs(load(weights), row) for row in rows])[mask].detach() for weights in (folder, other)
    )
    gap = now - torch.tensor([value for row in rows for value in row["logprobs"]])[mask]
    weights = gap.exp().clamp(max=1.5)
    expected = {
        "kl/initial": ((first - now).exp() - 1 - (first - now)).mean(),
        "mismatch/mean_abs_diff": gap.abs().mean(),
        "mismatch/max_abs_diff": gap.abs().max(),
        "mismatch/kl": (gap.exp() - 1 - gap).mean(),
        "mismatch/clipped": (gap.exp() > 1.5).double().mean(),
        "mismatch/ess": weights.mean() ** 2 / weights.square().mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-4
    )
    assert (metrics["kl/mean"], kl.controller.value) == (0, 0.04)  # the reference is the policy, so nothing adapts


def test_the_mismatch_and_the_kl_to_step_0(tiny):
    on_ranks(4, _metrics, tiny(), tiny(drift=0.02))


def _same_as_stock(loop, warning=None, **settings):
    """With the reference equal to the policy, the KL has no gradient, and the loop must be Megatron's own."""
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    with pytest.warns(UserWarning, match=warning) if warning and loop.chunks.last else contextlib.nullcontext():
        kl = KLRegularizer(loop.model, **settings)
    results = []
    for schedule in (loop.stock, kl.forward_backward):
        model_parallel_cuda_manual_seed(1)
        results.append((schedule(**loop.arguments(lm_loss)), loop.grads(), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-6)
    assert all(module.training for module in loop.model[0].modules())
    return kl.step()


def _add_bias(model):
    layer = model.output_layer
    layer.bias = torch.nn.Parameter(torch.linspace(-1, 1, layer.output_size_per_partition))


def _add_adapter(model):
    model.output_layer.register_forward_hook(lambda _, __, output: (2 * output[0].tanh(), output[1]))


def _freeze_head(model):
    model.output_layer.weight.requires_grad_(False)


def _unusual_models(folder, moe):
    layout = {"tp": 2, "sequence_parallel": True}
    _same_as_stock(Loop(folder, ROWS, layout, edit=_add_bias), "its head has a bias")
    _same_as_stock(Loop(folder, ROWS, layout, edit=_add_adapter), "has an adapter")
    _same_as_stock(Loop(folder, ROWS, layout, edit=_freeze_head))
    balanced = {
        "moe_router_load_balancing_type": "aux_loss",
        "moe_aux_loss_coeff": 0.1,
        "calculate_per_token_loss": True,
    }
    _same_as_stock(Loop(moe, ROWS, layout, **balanced))
    assert _same_as_stock(Loop(folder, ROWS, layout, hidden_dropout=0.1))["kl/mean"] == 0


def test_head_with_bias_or_adapter_frozen_head_moe_auxiliary_loss_and_dropout(tiny):
    on_ranks(2, _unusual_models, tiny(), tiny("qwen3_moe"))


def _batch_invariant_mode(folder):
    loop = Loop(folder, ROWS)
    loop.chunks.config.batch_invariant_mode = True
    for fused, message in [(True, "Turn kl_fused_head off"), (False, "don't depend on the batch.*not bit for bit")]:
        with pytest.warns(UserWarning, match=message) as caught:
            [KLRegularizer(loop.model, kl_fused_head=fused) for _ in range(2)]
        assert len(caught) == 1


def test_batch_invariant_mode_is_told_once_what_is_not_kept(tiny):
    on_ranks(1, _batch_invariant_mode, tiny())


def _as_hybrid(model):
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer.spec_utils import ModuleSpec

    from megatron_kl.app.model import layers

    config, layer = _initialised(model.config), layers.local_layer_spec(model.config)
    parts = HybridStackSubmodules(attention_layer=layer, final_norm=layers.RMSNorm)
    return HybridModel(
        config, ModuleSpec(HybridStack, submodules=parts), 128, 64, "****", position_embedding_type="rope"
    )


def _initialised(config):
    config.init_method = config.output_layer_init_method = config.embedding_init_method = lambda w: (
        torch.nn.init.normal_(w, std=0.1)
    )
    return config


def _with_mtp(model):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec

    config, layer = _initialised(model.config), get_gpt_layer_local_spec(normalization="RMSNorm")
    config.mtp_num_layers, config.masked_softmax_fusion = 1, False
    return GPTModel(config, layer, 128, 64, mtp_block_spec=get_gpt_mtp_block_spec(config, layer, False))


def _multi_token_prediction(folder):
    _same_as_stock(Loop(folder, ROWS, {"tp": 2}, edit=_with_mtp))
    _same_as_stock(Loop(folder, ROWS, {"tp": 2}, edit=_with_mtp, hidden_dropout=0.1))


@pytest.mark.skipif(not OLD_MEGATRON, reason="later versions can't build it without Transformer Engine")
def test_multi_token_prediction_keeps_its_own_loss(tiny):
    on_ranks(2, _multi_token_prediction, tiny())


def _newer_models(folder):
    def scale_logits(model):
        model.config.use_mup, model.config.mup_output_mult = True, 0.25

    _same_as_stock(Loop(folder, ROWS, {"tp": 2}, edit=scale_logits))
    loop = Loop(folder, ROWS, {"tp": 2}, edit=_as_hybrid)
    _same_as_stock(loop)
    kl, means = KLRegularizer(loop.model, kl_penalty_step_lag=1, kl_estimator="full"), []
    for step in range(3):
        kl.forward_backward(**loop.arguments(lm_loss))
        if step == 0:
            loop.optimizer.step()
        means.append(kl.step()["kl/mean"])
    assert means[0] == means[2] == 0 < means[1]


@pytest.mark.skipif(OLD_MEGATRON, reason="megatron-core 0.16 has neither")
def test_scaled_logits_and_hybrid_model(tiny):
    on_ranks(2, _newer_models, tiny())


def _weight_shards(folder, other):
    """The groups are real. The layers stay replicated, because the sharded ones need Transformer Engine's kernels."""
    from megatron.core import parallel_state, tensor_parallel

    tensor_parallel.layers.resolve_gtp_remat_group = lambda *_, **__: None
    grads = []
    for shards in (1, 2):
        parallel_state.initialize_model_parallel(gtp_remat_size=shards)
        loop = Loop(folder, ROWS)
        assert len(loop.rows) == len(ROWS) / 2
        KLRegularizer(loop.model, ref_checkpoint=other).forward_backward(**loop.arguments())
        grads.append(loop.grads())
        parallel_state.destroy_model_parallel()
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-7)


@pytest.mark.skipif(OLD_MEGATRON, reason="megatron-core 0.16 has no such axis")
def test_ranks_that_shard_the_weights_count_as_data_parallel(tiny):
    on_ranks(2, _weight_shards, *(tiny(drift=drift, num_hidden_layers=2) for drift in (0.0, 0.05)))


def _router_bias_and_exception(folder):
    router = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    loop, seen, fail = Loop(folder, ROWS, {"ep": 2, "dtype": "bf16"}, overlap=True, **router), [], []
    kl, module = KLRegularizer(loop.model), loop.chunks.models[0].decoder.layers[0].mlp.router
    first = torch.tensor([7.0, 7.01, 7.02, 7.03])
    module.expert_bias.copy_(first)
    module.register_forward_hook(lambda *_: seen.append(module.expert_bias.clone()) or (1 / 0 if fail else None))
    kl.forward_backward(**loop.arguments(lm_loss))
    loop.optimizer.step()
    kl.step()
    loop.chunks.finish_param_gather()
    policy = {name: value.clone() for name, value in loop.model[0].state_dict().items() if torch.is_tensor(value)}
    fail.append(True)
    with pytest.raises(ZeroDivisionError):
        kl.forward_backward(**loop.arguments(lm_loss))
    assert torch.equal(seen[-1], first)
    assert not torch.equal(module.expert_bias, first)
    assert all(torch.equal(value, loop.model[0].state_dict()[name]) for name, value in policy.items())
    assert loop.model[0].training
    fail.clear()
    kl.forward_backward(**loop.arguments(lm_loss))
    assert kl.step()["kl/mean"] > 0


def test_an_fp32_router_bias_is_swapped_and_the_policy_survives_an_exception(tiny):
    on_ranks(2, _router_bias_and_exception, tiny("qwen3_moe"))


def _bad_input(folder):
    loop = Loop(folder, ROWS, {"pp": 2}, calculate_per_token_loss=True)
    kl = KLRegularizer(loop.model, vocab_size=VOCAB)
    for change, message in [
        (lambda batch: {"labels": batch["labels"] + VOCAB}, "outside the vocabulary of 101"),
        (lambda batch: {"loss_mask": batch["labels"][:, 1:]}, "loss_mask has shape"),
        (lambda batch: {"labels": None}, "must pass labels="),
        (lambda batch: {"sampler_logprobs": batch["labels"] * 0 - 9999.0}, "holds -9999"),
        (lambda batch: {"sampler_logprobs": batch["labels"] * 0.0}, "2 of 4 micro-batches pass sampler_logprobs"),
    ]:
        with pytest.raises(ValueError, match=message):  # on every rank, though only the last one has the fault
            kl.forward_backward(**loop.arguments(change=change if dist.get_rank() == 3 else None))
    with pytest.raises(ValueError, match="data ran out"):
        kl.forward_backward(**{**loop.arguments(), "num_microbatches": 3})
    with pytest.raises(ValueError, match="ref_precomputed"):
        kl.forward_backward(**loop.arguments(change=lambda batch: {"ref_logprobs": batch["labels"] * 0.0}))
    with pytest.raises(ValueError, match="would be misweighted"):
        kl.forward_backward(**loop.arguments(lambda mask, output: zero_loss(mask + 1, output)))
    with pytest.raises(RuntimeError, match="still open"):
        kl.forward_backward(**loop.arguments())
    kl.discard()
    kl.forward_backward(**loop.arguments())
    assert kl.step()["kl/mean"] == 0
    for settings, message in [
        ({"kl_penalty_step_lag": 0, "kl_coef": 0}, "kl_penalty_step_lag"),
        ({"kl_penalty_step_lag": 1, "ref_checkpoint": folder}, "step_lag and ref_checkpoint conflict"),
        ({"kl_recompute_logits": True, "kl_fused_head": False}, "need the fused head"),
        ({"kl_source": "sampler"}, "kl_source"),
        ({"importance_sampling": "token-mask"}, "recompute_old_logprobs"),
        ({"aggregation": "seq-mean-token-sum-norm"}, "norm_length"),
        ({"temperature": 0}, "temperature"),
    ]:
        with pytest.raises(ValueError, match=message):
            KLRegularizer(loop.model, **settings)


def test_bad_input_fails_on_every_rank_and_leaves_the_regularizer_usable(tiny):
    on_ranks(4, _bad_input, tiny())


def _silent_mistakes(folder):
    loop = Loop(folder, ROWS)
    with pytest.raises(RuntimeError, match=r"never called penalize_advantages\(\)"):
        KLRegularizer(loop.model, kl_placement="reward").forward_backward(**loop.arguments())
    calls = itertools.count()
    with pytest.raises(RuntimeError, match="other labels"):
        KLRegularizer(loop.model).forward_backward(
            **loop.arguments(change=lambda b: {"labels": torch.full_like(b["labels"], next(calls))})
        )
    kl = KLRegularizer(loop.model)

    def by_labels(batch):
        return {"loss_mask": None, "labels": batch["labels"].masked_fill(batch["position_ids"] == 0, -100)}

    def unmasked(batch):
        return {"loss_mask": None, "labels": batch["labels"].clamp(min=0)}

    with pytest.raises(ValueError, match="no loss_mask="):
        kl.forward_backward(**loop.arguments(change=unmasked))
    for change in (by_labels, unmasked):  # a loop that masks by its labels may have a batch with nothing to mask
        kl.forward_backward(**loop.arguments(change=change))
        with pytest.raises(TypeError, match="updated must be True or False, got None"):
            kl.step(torch.optim.SGD(loop.model[0].parameters(), lr=0).step())
        kl.step()
    loop.chunks.config.hybrid_context_parallel = True
    with pytest.raises(ValueError, match="hybrid_context_parallel isn't supported"):
        KLRegularizer(loop.model)


def test_mistakes_that_would_be_silent(tiny):
    on_ranks(1, _silent_mistakes, tiny())


@pytest.mark.slow
def test_the_example_loop_holds_its_target_across_a_restart(tmp_path):
    def printed(*arguments):
        output = run(torchrun_command(2, "examples/minimal_loop.py", *arguments)).stdout
        return re.findall(r"lm loss (\S+), KL (\S+),", output)

    lines = printed("--steps", 75, "--save", tmp_path / "half") + printed("--load", tmp_path / "half")
    assert len(lines) == 10
    assert float(lines[-1][0]) < 4.0
    # A reference that had moved to the loaded weights would let the loss fall further.
    assert float(lines[-1][0]) == pytest.approx(float(lines[4][0]), abs=0.1)
    assert float(lines[-1][1]) == pytest.approx(0.05, rel=0.25)
