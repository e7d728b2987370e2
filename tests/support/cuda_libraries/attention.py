"""Plain-torch stand-ins for Transformer Engine's cuDNN attention, and for the kernels of its ring over CP ranks.

Operands are [s, b, heads, d], or packs [t, heads, d]. Inside they are [b, heads, s, d], and a pack is one row.
"""

import torch


def _rows(x, *, heads):
    """In fp32, with each key or value repeated for the heads that share it."""
    x = x[:, None] if x.dim() == 3 else x
    return x.permute(1, 2, 0, 3).float().repeat_interleave(heads // x.shape[2], dim=1)


def _like(operand, rows):
    """Undo `_rows`, summing over the heads that share a key or value."""
    summed = rows.unflatten(1, (operand.shape[-2], -1)).sum(2)
    return summed.permute(2, 0, 1, 3).reshape(operand.shape).to(operand.dtype).contiguous()


def _places(offsets):
    """Each token's sequence, and its position in that."""
    sequences = torch.repeat_interleave(offsets.diff().long())
    return sequences, torch.arange(len(sequences)) - offsets[sequences]


def _scores(q, k, scale, mask, q_offsets, k_offsets):
    heads = q.shape[-2]
    if q.dim() == 4:
        q_offsets = torch.tensor([0, len(q)])
        k_offsets = torch.tensor([0, len(k)])
    q_sequences, q_positions = _places(q_offsets)
    k_sequences, k_positions = _places(k_offsets)
    visible = q_sequences[:, None] == k_sequences
    assert ("PADDING" in mask.name) == (q.dim() == 3)
    if "CAUSAL" in mask.name:
        assert torch.equal(q_offsets, k_offsets)
        visible &= q_positions[:, None] >= k_positions
    return (scale * _rows(q, heads=heads) @ _rows(k, heads=heads).mT).masked_fill(~visible, -torch.inf)


def _check_plain(layout, bias, softmax, window, dropout, offsets, padded_offsets):
    assert layout.name.startswith(("NVTE_SB", "NVTE_T"))
    assert (bias.name, softmax.name, window[0], dropout) == ("NVTE_NO_BIAS", "NVTE_VANILLA_SOFTMAX", -1, 0)
    assert padded_offsets is None or torch.equal(offsets, padded_offsets)


def fused_attn_fwd(
    q_longest, k_longest, is_training, scale, dropout, zero_fill, layout, out_format, fp8_format, bias, mask, softmax,
    window, bottom_right, q_offsets, k_offsets, q, k, v, dtype, q_padded_offsets, *unused,
):  # fmt: skip
    _check_plain(layout, bias, softmax, window, dropout, q_offsets, q_padded_offsets)
    assert q_offsets.diff().max() <= q_longest
    scores = _scores(q, k, scale, mask, q_offsets, k_offsets)
    out = _like(q, scores.softmax(-1) @ _rows(v, heads=q.shape[-2]))
    lse = scores.logsumexp(-1, keepdim=True)
    random_state = torch.zeros(2, dtype=torch.long)
    return [out, lse[0].transpose(0, 1).contiguous() if q.dim() == 3 else lse, random_state]


def fused_attn_bwd(
    q_longest, k_longest, scale, dropout, zero_fill, layout, out_format, grad_format, grads_layout, fp8_format,
    fp8_grad_format, bias, mask, softmax, window, bottom_right, deterministic, q_offsets, k_offsets, q, k, v, out,
    grad, dtype, saved, q_padded_offsets, *unused,
):  # fmt: skip
    """In a ring, `out` and the saved log-sum-exp are those over all ranks' keys."""
    _check_plain(layout, bias, softmax, window, dropout, q_offsets, q_padded_offsets)
    lse = saved[0].transpose(0, 1) if q.dim() == 3 else saved[0]
    probabilities = (_scores(q, k, scale, mask, q_offsets, k_offsets) - lse).exp()
    queries, keys, values, out, grad = (_rows(x, heads=q.shape[-2]) for x in (q, k, v, out, grad))
    scores_grad = scale * probabilities * (grad @ values.mT - (grad * out).sum(-1, keepdim=True))
    q_grad = _like(q, scores_grad @ keys)
    k_grad = _like(k, scores_grad.mT @ queries)
    v_grad = _like(v, probabilities.mT @ grad)
    return [q_grad, k_grad, v_grad, None, None]


def _half(offsets, which):
    """The tokens in the first or second half of their sequence."""
    sequences, positions = _places(offsets)
    return (positions >= offsets.diff()[sequences] // 2) == bool(which)


def thd_read_half_tensor(x, offsets, which):
    return x[_half(offsets, which)]


def thd_read_second_half_lse(lse, offsets, is_packed, length):
    assert is_packed
    return lse[:, _half(offsets, 1)].contiguous()


def thd_second_half_lse_correction(lse, step_lse, offsets, is_packed):
    assert is_packed
    tokens = _half(offsets, 1)
    lse[:, tokens] = torch.logaddexp(lse[:, tokens], step_lse)


def thd_out_correction(out, step_out, lse, step_lse, offsets, only_second_half, is_packed):
    assert is_packed
    tokens = _half(offsets, 1) if only_second_half else slice(None)
    out[tokens] += (step_out * (step_lse - lse[:, tokens]).exp().T[..., None]).to(out.dtype)


def thd_grad_correction(grad, step_grad, offsets, *actions):
    """There is an action for each half. Where one is "none", `step_grad` has only the other half."""
    for which, action in enumerate(actions):
        if action != "none":
            tokens = _half(offsets, which)
            part = step_grad if "none" in actions else step_grad[tokens]
            grad[tokens] = grad[tokens] + part if action == "add" else part


KERNELS = (
    fused_attn_fwd, fused_attn_bwd, thd_read_half_tensor, thd_read_second_half_lse, thd_second_half_lse_correction,
    thd_out_correction, thd_grad_correction,
)  # fmt: skip
