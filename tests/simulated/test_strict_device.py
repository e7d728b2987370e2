"""The strict device catches each thing that it claims to, and lets through what CUDA lets through."""

import copy
import functools
import traceback

import pytest
import torch
import torch.distributed as dist

from megatron_kl import score_logits
from megatron_kl.distributed import groups
from tests.support.strict_device import counting, kernel, on_strict_ranks

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def device(*shape):
    return torch.ones(shape or (3,), device="cuda")


def pinned():
    return torch.ones(3, pin_memory=True)


def count(kind, action):
    with counting() as counts:
        action()
    return len(counts.of(kind))


@check
def tensors_keep_their_place():
    x = device().requires_grad_()
    layer = torch.nn.Linear(3, 3).to(torch.cuda.current_device())
    layer(x)[1:].sum().backward()
    made = [x + 1, x[1:], x.data, x.grad, layer.weight.grad, x.new_zeros(1), x.new_tensor([1]), copy.deepcopy(x)]
    made += [torch.zeros_like(x), torch.arange(3, device=x.device), torch.ones(3).type_as(x), torch.ones(3).to(x)]
    assert [(tensor.is_cuda, tensor.is_cpu, str(tensor.device)) for tensor in made] == [(True, False, "cuda:0")] * 12
    assert not any(tensor.is_cuda for tensor in (x.cpu(), torch.ones(3), torch.zeros_like(x, device="cpu")))
    assert x.type() == "torch.cuda.FloatTensor"
    with torch.device("meta"):
        assert torch.ones(1).device.type == "meta"


@check
def a_move_copies_and_its_gradient_comes_back():
    host = torch.tensor([1.0, 2.0], requires_grad=True)
    moved = host.to("cuda", torch.float64)
    moved.square().sum().backward()
    moved.detach().zero_()
    assert (host.tolist(), host.grad.tolist(), host.grad.is_cuda) == ([1, 2], [2, 4], False)


@check
def a_nested_tensor_is_where_its_values_are():
    host = torch.nested.as_nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged)
    moved = host.to("cuda")
    assert [tensor.is_cuda for tensor in (host, moved, moved * 2, moved.values())] == [False, True, True, True]
    assert moved.shape == host.shape
    with pytest.raises(RuntimeError, match="same device"):
        moved + host


@check
def mixed_devices_raise():
    for action in (
        lambda: device() + torch.ones(3),
        lambda: device().sum() * torch.ones(3),
        lambda: torch.tensor(1.0).add_(device().sum()),
        lambda: torch.stack([device().sum(), torch.tensor(1.0)]),
        lambda: torch.add(device(), 1, out=torch.ones(3)),
        lambda: torch.ones(3)[device().long()],
        lambda: device().index_put_((device().long(),), torch.ones(3)),
        lambda: device().gather(0, torch.zeros(1, dtype=torch.long)),
        lambda: torch.nn.Linear(3, 3)(device()),
    ):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode(), pytest.raises(RuntimeError, match="same device"):
                action()
    assert (device() * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


@check
def a_generator_of_the_other_device_raises():
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="generator"):
        torch.ones(2).normal_(generator=torch.Generator("cuda"))
    assert torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).is_cuda


@check
def numpy_and_pinning_need_a_host_tensor():
    with pytest.raises(TypeError, match="numpy"):
        device().numpy()
    with pytest.raises(RuntimeError, match="pinned"):
        device().pin_memory()
    assert device().cpu().numpy().sum() == 3


@check
def gemms_take_what_cuda_takes():
    half = torch.full((1, 257), 1.0, device="cuda", dtype=torch.bfloat16)
    total = device(1, 1)
    assert torch.addmm(total, half, half.T, out_dtype=torch.float32, out=total).item() == 258
    assert torch.mm(half, half.T, out_dtype=torch.float32).item() == 257  # which bf16 can't hold
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(half, half.T, out_dtype=torch.float16)
    with pytest.raises(NotImplementedError):
        torch.mm(half.cpu(), half.T.cpu(), out_dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="int64"):
        half.long() @ half.long().T


@check
def an_empty_sparse_gradient_costs_nothing():
    weight = device(4, 2).requires_grad_()
    main_grad = device(4, 2)
    with counting() as counts:
        weight.backward(torch.zeros_like(weight, layout=torch.sparse_coo))
        main_grad.add_(weight.grad.data)
    assert weight.grad.is_sparse
    assert weight.grad.is_cuda
    assert not counts.events
    assert main_grad.sum() == 8


@check
def a_kernel_takes_no_host_tensor():
    with pytest.raises(ValueError, match="cpu tensor"):
        score_logits(torch.ones(1, 4), torch.tensor([0]), backend="triton", tp_group=None)
    double = kernel(lambda x: x + x.clone())
    x = device()
    assert count("launch", lambda: double(x)) == 1
    assert double(x).is_cuda


@check
def reading_an_unfinished_download_raises():
    arriving = device().to("cpu", non_blocking=True)
    for read in (arriving.sum, arriving.tolist, arriving.numpy, arriving[0].item, lambda: pinned().copy_(arriving)):
        with pytest.raises(RuntimeError, match="races"):
            read()
    assert arriving.to("cuda", non_blocking=True).is_cuda  # the queue keeps these two in order
    torch.cuda.synchronize()
    assert arriving.sum() == 3


@check
def overwriting_an_unfinished_upload_raises():
    leaving = pinned()
    device(2).copy_(leaving[:2], non_blocking=True)
    assert leaving.sum() == 3
    leaving[2:].zero_()
    with pytest.raises(RuntimeError, match="races"):
        leaving[1:].zero_()
    torch.cuda.current_stream().synchronize()
    leaving.zero_()


@check
def an_event_finishes_only_what_came_before_it():
    first = device().to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = device().to("cpu", non_blocking=True)
    event.synchronize()
    assert first.sum() == 3
    with pytest.raises(RuntimeError, match="races"):
        second.sum()


@check
def each_kind_of_sync_is_counted():
    x, mask, index, host = device(), device().bool(), device().long(), pinned()
    syncing = [
        *(x[0].item, x.tolist, x.cpu, x.nonzero, x.unique, torch.ones(3).cuda, torch.cuda.synchronize),
        lambda: bool(x[0]),
        lambda: x[mask],
        lambda: x[[0, 1]],
        lambda: x.__setitem__(index, 1.0),
        lambda: x.masked_select(mask),
        lambda: x.repeat_interleave(index),
        lambda: torch.equal(x, x),
        lambda: torch.tensor([1], device="cuda"),
        lambda: torch.ones(3).copy_(x, non_blocking=True),  # to pageable memory
    ]
    free = [
        lambda: x[index],
        lambda: x.__setitem__(mask, 1.0),
        lambda: x.repeat_interleave(index, output_size=3),
        lambda: torch.nonzero_static(x, size=3),
        lambda: torch._assert_async(x[0]),
        lambda: torch.full((), 2.0, device="cuda"),
        lambda: torch.ones(3).to("cuda", non_blocking=True),
        lambda: torch._foreach_copy_([host], [x], non_blocking=True),
    ]
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert [count("sync", action) for action in syncing] == [1] * len(syncing)
            assert [count("sync", action) for action in free] == [0] * len(free)


@check
def the_sync_debug_mode_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            device().sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@check
def a_graph_refuses_syncs_and_replays_without_python():
    x = device()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
    factor = 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = (x * factor).sum()
    factor = 7
    x.fill_(5)
    graph.replay()
    assert total.item() == 30


@check
def a_capture_changes_no_tensor():
    x, y = device(), device()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.mul_(2).add_(1)
        kernel(lambda tensor: tensor.mul_(5))(y)
    assert (x.tolist(), y.tolist()) == ([1] * 3, [1] * 3)
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([3] * 3, [5] * 3)


@check
def work_is_counted_by_kind_and_caller():
    from megatron.core.fusions.fused_bias_gelu import bias_gelu

    from megatron_kl.ops.gemm import matmul_into

    x = device(2, 2).requires_grad_()
    out = device(2, 2)
    with counting() as counts:
        matmul_into(out, x.detach().T, x.detach()[:2])
        torch.ones(5).mul_(2).cuda()
        gelu = bias_gelu(x, x)
        gelu.backward(out)
    assert [event.what for event in counts.of("launch", by="ours")] == ["aten.mm.out"]
    assert counts.of("launch", inside="gemm:matmul_into") == counts.of("launch", by="ours")
    assert len(counts.of("launch", by="megatron")) == 10
    assert len(counts.of("backward launch", by="megatron")) >= 10
    assert not counts.of("backward launch", by="ours")
    assert (counts.of("host arithmetic").size, counts.of("upload").size, counts.of("download").size) == (5, 20, 0)
    assert counts.of("allocation", by="test")[0].size == 20


@check
def memory_is_counted_while_it_lives():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    view = (device(100) + 1)[:1]
    assert (torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before) == (400, 800)
    del view
    assert torch.cuda.memory_allocated() == before


@check
def collectives_are_real_and_counted():
    x = device(4) * (dist.get_rank() + 1)
    with counting() as counts:
        part = groups.reduce_scatter(x, dist.group.WORLD)
    assert part.tolist() == [3, 3]
    assert (len(counts.of("collective", by="ours")), counts.of("collective").size) == (1, 16)
    assert not counts.of("sync")
    assert count("sync", lambda: groups.gather_objects("text", dist.group.WORLD)) == 1


@check
def nccl_refuses_what_gloo_would_take():
    nccl = dist.new_group(backend="nccl")
    for tensor, error, message in (
        (torch.ones(1), RuntimeError, "device type cpu"),
        (device().short(), TypeError, "not supported"),
        (device(4)[::2], ValueError, "contiguous"),
    ):
        with pytest.raises(error, match=message):
            dist.broadcast(tensor, 0, group=nccl)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_gather([torch.ones(3), torch.ones(3)], device(), group=nccl)
    for backend in ("gloo", "cpu:gloo,cuda:nccl"):
        assert groups.all_reduce(torch.ones(1), dist.new_group(backend=backend)) == 2


@check
def a_group_without_a_named_back_end_has_only_nccl():
    for group in (dist.group.WORLD, dist.new_group()):
        assert (dist.get_backend(group), dist.get_backend_config(group)) == ("undefined", "cuda:nccl")
        assert group._device_types == [torch.device("cuda")]
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group()
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    assert (dist.get_backend(), dist.get_backend_config()) == ("undefined", "cuda:nccl")


def _failures():
    failures = {}
    for name, function in CHECKS.items():
        try:
            function()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@functools.cache
def failures():
    first, second = on_strict_ranks(2, _failures, world_backend="undefined")
    return second | first


@pytest.mark.parametrize("name", CHECKS)
def test_the_strict_device(name):
    if name in failures():
        pytest.fail(failures()[name], pytrace=False)
