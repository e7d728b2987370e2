"""Values and gradients against the installed functions of TRL, verl and Megatron. Those that have TP run with it."""

import importlib
import types

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from megatron_kl import score_hidden, score_logits
from tests.support.ranks import OLD_MEGATRON, on_ranks

TOKENS = 12
VOCAB = 96
K = 7
TEMPERATURE = 0.8
NO_BIAS = None
# Each of TRL's betas, with our keywords for it.
BETAS = [
    (0.0, {"estimator": "forward"}),
    (0.0, {"estimator": "jsd", "jsd_beta": 0.0}),
    (0.1, {"estimator": "jsd", "jsd_beta": 0.1}),
    (0.5, {"estimator": "jsd"}),
    (1.0, {"estimator": "jsd", "jsd_beta": 1.0}),
    (1.0, {"estimator": "reverse"}),
]


class Batch:
    """A student, and a teacher that is wider but much alike, so that both have mass on either's top K."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.labels = torch.randint(VOCAB, (TOKENS,), generator=generator)
        self.teacher_hidden = torch.randn(TOKENS, 20, generator=generator)
        self.teacher_weight = 0.5 * torch.randn(VOCAB, 20, generator=generator)
        self.hidden = self.teacher_hidden[:, :16].clone()
        self.weight = self.teacher_weight[:, :16].clone()
        self.logits = self.hidden @ self.weight.T
        self.teacher_logits = self.teacher_hidden @ self.teacher_weight.T
        self.top_logprobs, self.top_ids = self.teacher_logits.log_softmax(1).topk(K)


def assert_agree(ours, theirs, *operands):
    """Two functions give the same per-token results, and the same gradients of a random weighting of them."""
    found = []
    for function in (ours, theirs):
        leaves = [operand.clone().requires_grad_() for operand in operands]
        result = function(*(leaf.clone() for leaf in leaves))  # some peers overwrite their input
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
        found.append((result, *torch.autograd.grad(result, leaves, upstream)))
    for got, wanted in zip(*found, strict=True):
        largest = wanted.abs().max().item()
        assert largest > 0.01
        torch.testing.assert_close(got, wanted, rtol=0, atol=2e-5 * max(largest, 1))


@pytest.mark.parametrize(("softcap", "ref_softcap"), [(None, None), (5.0, 3.0)])
@pytest.mark.parametrize(("beta", "settings"), BETAS)
def test_trls_dense_divergences(beta, settings, softcap, ref_softcap):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    batch = Batch()
    reference = {"ref_hidden": batch.teacher_hidden, "ref_weight": batch.teacher_weight, "ref_softcap": ref_softcap}
    teacher = (batch.teacher_hidden, batch.teacher_weight, NO_BIAS)
    scale = 1.0

    def ours(hidden, weight):
        options = {"temperature": TEMPERATURE, "softcap": softcap, **reference, **settings}
        return score_hidden(hidden, weight, batch.labels, **options).kl

    def trls(hidden, weight):
        options = (beta, TEMPERATURE, scale, softcap, scale, ref_softcap)
        return ChunkedDivergenceFunction.apply(hidden, weight, NO_BIAS, *teacher, *options)[0]

    assert_agree(ours, trls, batch.hidden, batch.weight)


@pytest.mark.parametrize("rest", ["tail", "renormalize"])
@pytest.mark.parametrize(("beta", "settings"), BETAS)
def test_trls_divergences_on_the_students_top_k(beta, settings, rest):
    """The student finds its top K, and the teacher scores those ids."""
    from trl.experimental.sdpo.loss_utils import compute_topk_self_distillation_loss

    batch = Batch()

    def ours(logits):
        ids = score_logits(logits, batch.labels, top_k=K).top_ids
        teachers = score_logits(batch.teacher_logits, batch.labels, ids=ids).id_logprobs
        return score_logits(logits, batch.labels, ref_top_ids=ids, ref_top_logprobs=teachers, rest=rest, **settings).kl

    def trls(logits):
        options = {"distillation_topk": K, "distillation_alpha": beta, "distillation_add_tail": rest == "tail"}
        return compute_topk_self_distillation_loss(logits, batch.teacher_logits, **options)

    assert_agree(ours, trls, batch.logits)


def _trls_head(hidden, weight, labels, *, support_ids=None, score_ids=None):
    from trl.kernels import ChunkedLogProbFunction

    chunk_size = 40
    softcap = None
    scale = 1.0
    options = (TEMPERATURE, chunk_size, softcap, scale, ("entropy",), support_ids, score_ids)
    logprobs, entropy, *_, id_logprobs = ChunkedLogProbFunction.apply(hidden, weight, NO_BIAS, labels, *options)
    return types.SimpleNamespace(logprobs=logprobs, entropy=entropy, id_logprobs=id_logprobs)


@pytest.mark.parametrize("entropy", [False, True])
def test_trls_keep_sets(entropy):
    """Without the entropy, ours takes the path that has no GEMM. With it, both keep that over the whole vocabulary."""
    batch = Batch()
    sizes = torch.tensor([1, 2, 5, 1, 40, 3, VOCAB, 2, 1, 9, 17, 4])
    sets = [row.topk(size).indices for row, size in zip(batch.logits, sizes.tolist(), strict=True)]
    labels = torch.stack([ids[len(ids) // 2] for ids in sets])
    keep = {"keep_ids": torch.cat(sets), "keep_offsets": torch.nn.functional.pad(sizes.cumsum(0), (1, 0))}
    support_ids = pad_sequence(sets, batch_first=True, padding_value=-1)

    def results(scores):
        return torch.stack([scores.logprobs, scores.entropy]) if entropy else scores.logprobs

    def ours(hidden, weight):
        return results(score_hidden(hidden, weight, labels, temperature=TEMPERATURE, entropy=entropy, **keep))

    def trls(hidden, weight):
        return results(_trls_head(hidden, weight, labels, support_ids=support_ids))

    assert_agree(ours, trls, batch.hidden, batch.weight)


def test_trls_selected_ids_with_padding_repeats_and_the_label():
    batch = Batch()
    ids = batch.top_ids.clone()
    ids[::2, -2:] = -1
    ids[::3, 1] = ids[::3, 2]
    ids[::4, 3] = batch.labels[::4]

    def results(scores):
        return torch.column_stack([scores.logprobs, scores.id_logprobs])

    def ours(hidden, weight):
        return results(score_hidden(hidden, weight, batch.labels, temperature=TEMPERATURE, ids=ids))

    def trls(hidden, weight):
        return results(_trls_head(hidden, weight, batch.labels, score_ids=ids))

    assert_agree(ours, trls, batch.hidden, batch.weight)


def _shard(logits):
    return logits.chunk(dist.get_world_size(), dim=1)[dist.get_rank()].contiguous()


def _our_top_k_loss(batch, *, rest):
    reference = {"ref_top_ids": batch.top_ids, "ref_top_logprobs": batch.top_logprobs}
    options = {"estimator": "forward", "rest": rest, "tp_group": dist.group.WORLD, **reference}
    return lambda logits: score_logits(logits, batch.labels, **options).kl


def _against_verl(engine):
    from megatron.core import parallel_state
    from verl.workers.config import DistillationLossConfig

    compute_forward_kl_topk = importlib.import_module(
        f"verl.trainer.distillation.{engine}.losses"
    ).compute_forward_kl_topk
    parallel_state.initialize_model_parallel(dist.get_world_size())
    batch = Batch()
    teacher = [torch.nested.as_nested_tensor([x], layout=torch.jagged) for x in (batch.top_logprobs, batch.top_ids)]

    def verls(clamp):
        config = types.SimpleNamespace(distillation_loss=DistillationLossConfig(log_prob_min_clamp=clamp))
        return lambda logits: compute_forward_kl_topk(logits[None], *teacher, config, "bshd")["distillation_losses"][0]

    torch.compiler.set_stance("force_eager")  # or it compiles a maximum
    assert_agree(_our_top_k_loss(batch, rest="truncate"), verls(clamp=None), _shard(batch.logits))

    floor = -4.0
    assert 0 < (batch.logits.log_softmax(1).gather(1, batch.top_ids) < floor).float().mean() < 1

    def clamped(logits):
        """verl's clamp is no option of ours, but plain torch on the picked logprobs."""
        log_p = score_logits(logits, batch.labels, ids=batch.top_ids, tp_group=dist.group.WORLD).id_logprobs
        log_q = batch.top_logprobs.clamp(min=floor)
        return (log_q.exp() * (log_q - log_p.clamp(min=floor))).sum(1)

    assert_agree(clamped, verls(clamp=floor), _shard(batch.logits))


@pytest.mark.skipif(not OLD_MEGATRON, reason="verl's Megatron loss doesn't import with megatron-core 0.21")
def test_verls_truncated_forward_kl_at_tp_2():
    on_ranks(2, _against_verl, engine="megatron")


def test_verls_truncated_forward_kl_for_fsdp():
    on_ranks(1, _against_verl, engine="fsdp")


def _against_megatrons_forward_kl():
    from megatron.core.ops.mtp_kl_loss import vocab_parallel_kl_div

    batch = Batch()
    teacher = _shard(batch.teacher_logits)
    group = dist.group.WORLD

    def ours(logits):
        options = {"estimator": "forward", "temperature": TEMPERATURE, "tp_group": group}
        return score_logits(logits, batch.labels, ref_logits=teacher, **options).kl * TEMPERATURE**2

    def megatrons(logits):
        return vocab_parallel_kl_div(logits, teacher, temperature=TEMPERATURE, tp_group=group)

    with torch.compiler.set_stance("force_eager"):
        assert_agree(ours, megatrons, _shard(batch.logits))


@pytest.mark.skipif(OLD_MEGATRON, reason="megatron-core 0.16 has no vocab_parallel_kl_div")
def test_megatrons_forward_kl_at_tp_2():
    on_ranks(2, _against_megatrons_forward_kl)


def _against_megatrons_top_k_loss():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.training.distillation.cached_logits_loss import topk_kl_div

    parallel_state.initialize_model_parallel(2)
    batch = Batch()
    teacher = (batch.top_logprobs[:, None], batch.top_ids[:, None])
    layout = {"tp_size": 2, "tp_rank": dist.get_rank(), "tp_group": dist.group.WORLD}

    def megatrons(*, tail):
        def loss(logits):
            share = topk_kl_div(logits[:, None], *teacher, **layout, add_ghost_token=tail)
            return tensor_parallel.reduce_from_tensor_model_parallel_region(share[0])

        return loss

    assert_agree(_our_top_k_loss(batch, rest="tail"), megatrons(tail=True), _shard(batch.logits))
    assert_agree(_our_top_k_loss(batch, rest="truncate"), megatrons(tail=False), _shard(batch.logits))


@pytest.mark.skipif(OLD_MEGATRON, reason="megatron-core 0.16 has no topk_kl_div")
def test_megatrons_top_k_loss_with_and_without_its_tail_at_tp_2():
    on_ranks(2, _against_megatrons_top_k_loss)
