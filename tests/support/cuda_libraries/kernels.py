"""Plain-torch stand-ins for the compiled kernels of Transformer Engine and Apex, with their callers' arguments.

They compute in fp32. An option that they don't implement is an error, and is never passed over.
"""

import itertools

import torch

DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so to torch its op(A) op(B) is op(B) @ op(A)."""
    assert a.dtype == b.dtype, "cuBLAS takes operands of one dtype"
    assert a.is_contiguous()
    assert b.is_contiguous()
    right = a.flatten(0, -2).float()
    left = b.flatten(0, -2).float().T if transpose_b else b.float()
    return left @ (right.T if transpose_a else right)


def _store(result, out, *, accumulate):
    result = result.view(out.shape)
    return out.copy_(out + result if accumulate else result)


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, gelu_input, is_backward,
    workspace, workspace_size, accumulate, split_accumulator, *, comm_overlap, alpha, beta, **overlap_options,
):  # fmt: skip
    assert (quantizer, bool(gelu), comm_overlap, alpha, beta) == (None, False, None, 1, accumulate)
    result = _product(a, transpose_a, b, transpose_b)
    bias_grad = None
    if bias is not None and is_backward:
        bias_grad = b.flatten(0, -2).float().sum(0).to(b.dtype)
    elif bias is not None:
        result += bias
    if out is None:
        assert not accumulate
        out = torch.empty_like(result, dtype=a.dtype if out_dtype is None else DTYPES[out_dtype.name])
    return _store(result, out, accumulate=accumulate), bias_grad, None, None


def te_general_grouped_gemm(
    all_a, transpose_a, all_b, transpose_b, outs, out_dtype, splits, biases, bias_dtype, single_output, gelu_inputs,
    is_backward, workspaces, workspace_size, accumulate, split_accumulator, sm_count,
):  # fmt: skip
    assert not any(tensor.numel() for tensor in [*biases, *gelu_inputs])
    for a, b, out in zip(all_a, all_b, outs[0].split(splits) if single_output else outs, strict=True):
        _store(_product(a, transpose_a, b, transpose_b), out, accumulate=accumulate)
    return biases


def rmsnorm_fwd(x, weight, eps, out, quantizer, out_dtype, sm_margin, zero_centered):
    assert (out, quantizer, zero_centered) == (None, None, False)
    inverse_rms = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * inverse_rms * weight).to(DTYPES[out_dtype.name]), None, inverse_rms.flatten()


def rmsnorm_bwd(grad, x, inverse_rms, weight, sm_margin, zero_centered):
    normed = x.flatten(0, -2) * inverse_rms[:, None]
    grad = grad.reshape(normed.shape).float()
    scaled = grad * weight
    x_grad = inverse_rms[:, None] * (scaled - normed * (scaled * normed).mean(1, keepdim=True))
    return x_grad.view(x.shape).to(x.dtype), (grad * normed).sum(0).to(weight.dtype)


def _positions(length, cp_size, cp_rank):
    """Of one sequence's local tokens. A rank has one of its 2 cp_size chunks from each end."""
    if cp_size == 1:
        return torch.arange(length)
    chunks = torch.arange(length * cp_size).view(2 * cp_size, -1)
    return torch.cat([chunks[cp_rank], chunks[-1 - cp_rank]])


def _rotate(x, angles, start_positions, layout, interleaved, offsets, cp_size, cp_rank):
    assert (start_positions, interleaved) == (None, False)
    assert angles.shape[1:] == (1, 1, x.shape[-1])
    if layout.name == "NVTE_THD":
        lengths = (offsets // cp_size).diff().tolist()
        angles = angles[torch.cat([_positions(length, cp_size, cp_rank) for length in lengths]), 0]
    else:
        assert layout.name == "NVTE_SBHD"
        angles = angles[_positions(len(x), cp_size, cp_rank)]
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype).contiguous()


def fused_rope_forward(x, angles, *options):
    return _rotate(x, angles, *options)


def fused_rope_backward(grad, angles, *options):
    return _rotate(grad, -angles, *options)


def convert_thd_to_bshd(packed, offsets, batch_size, longest):
    padded = packed.new_zeros(batch_size, longest, *packed.shape[1:])
    for row, (begin, end) in zip(padded, itertools.pairwise(offsets.tolist()), strict=True):
        row[: end - begin] = packed[begin:end]
    return padded


def convert_bshd_to_thd(padded, offsets, tokens):
    packed = padded.new_zeros(tokens, *padded.shape[2:])
    for row, (begin, end) in zip(padded, itertools.pairwise(offsets.tolist()), strict=True):
        packed[begin:end] = row[: end - begin]
    return packed


def multi_tensor_l2norm(chunk_size, overflow, tensor_lists, per_tensor=False):
    (tensors,) = tensor_lists
    norms = torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors])
    return torch.linalg.vector_norm(norms)[None], norms if per_tensor else norms[:0]


def multi_tensor_scale(chunk_size, overflow, tensor_lists, scale):
    for source, target in zip(*tensor_lists, strict=True):
        target.data.copy_(source.data.float() * scale)


def multi_tensor_adam(chunk_size, skip, tensor_lists, lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay):
    assert decoupled
    assert corrects_bias
    for grad, parameter, mean, square in zip(*tensor_lists, strict=True):
        mean.copy_(beta1 * mean + (1 - beta1) * grad)
        square.copy_(beta2 * square + (1 - beta2) * grad * grad)
        direction = (mean / (1 - beta1**step)) / ((square / (1 - beta2**step)).sqrt() + eps)
        parameter.data -= lr * (direction + decay * parameter.data)


OPTIMIZER = (multi_tensor_l2norm, multi_tensor_scale, multi_tensor_adam)
LAYERS = (
    generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd, fused_rope_forward, fused_rope_backward,
    convert_thd_to_bshd, convert_bshd_to_thd,
)  # fmt: skip
