"""Checks that need a pretended GPU, which lasts as long as its process.

As a script, it runs each `check_*` on three ranks, and writes their errors to a folder.
"""

import io
import json
import os
import sys
import traceback
from datetime import timedelta
from importlib import metadata
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from seqcheck.stand_ins.gpu.patching import CannotPretend
from seqcheck.stand_ins.gpu.pretending import pretend_gpus

RANKS = range(3)
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)
STRIDINGS = {
    "contiguous": lambda tensor: tensor.clone(),
    "transposed": lambda tensor: tensor.T.contiguous().T,
    "with gaps": lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
}


def each_kind():
    """Give makers of a rank's tensor and of an empty one, in each dtype and with each stride."""
    for dtype, strided in product(DTYPES, STRIDINGS.values()):

        def of(rank, rows=3, dtype=dtype, strided=strided):
            return strided((torch.arange(2 * rows).reshape(rows, 2) + 7 * rank).to("cuda", dtype))

        yield of, lambda rows=3, of=of: of(0, rows).zero_()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_broadcast_and_reductions(rank):
    for of, _ in each_kind():
        dist.broadcast(sent := of(rank), 1)
        same(sent, of(1))
        dist.all_reduce(total := of(rank))
        same(total, sum(map(of, RANKS)))
        dist.all_reduce(most := of(rank), dist.ReduceOp.MAX, async_op=True).wait()
        same(most, of(2))
        dist.reduce(total := of(rank), 2)
        if rank == 2:
            same(total, sum(map(of, RANKS)))
        if total.is_floating_point():
            dist.all_reduce(mean := of(rank), dist.ReduceOp.AVG)
            same(mean, of(1))
            dist.all_reduce(half := of(rank), dist._make_nccl_premul_sum(0.5))
            same(half, sum(map(of, RANKS)) / 2)


def check_gathers(rank):
    for of, empty in each_kind():
        dist.all_gather(parts := [empty() for _ in RANKS], of(rank))
        same(parts, [*map(of, RANKS)])
        dist.all_gather(parts := [empty(r + 1) for r in RANKS], of(rank, rank + 1))
        same(parts, [of(r, r + 1) for r in RANKS])
        dist.all_gather_into_tensor(whole := empty(9), of(rank))
        same(whole, torch.cat([*map(of, RANKS)]))
        dist.all_gather_into_tensor(stacked := empty(9).reshape(3, 3, 2), of(rank))
        same(stacked, torch.stack([*map(of, RANKS)]))
        parts = [empty() for _ in RANKS]
        dist.gather(of(rank), parts if rank == 0 else None, 0)
        if rank == 0:
            same(parts, [*map(of, RANKS)])


def check_scatters(rank):
    for of, empty in each_kind():
        dist.scatter(own := empty(), [*map(of, RANKS)] if rank == 0 else None, 0)
        same(own, of(rank))
        dist.reduce_scatter_tensor(own := empty(), of(rank, 9))
        same(own, sum(of(r, 9) for r in RANKS).chunk(3)[rank])
        dist.reduce_scatter(own := empty(rank + 1), [of(rank, r + 1) for r in RANKS])
        same(own, sum(of(r, rank + 1) for r in RANKS))


def check_all_to_all(rank):
    for of, empty in each_kind():
        dist.all_to_all(parts := [empty(rank + 1) for _ in RANKS], [of(rank, r + 1) for r in RANKS])
        same(parts, [of(r, rank + 1) for r in RANKS])
        dist.all_to_all_single(whole := empty(3 * rank + 3), of(rank, 6), [rank + 1] * 3, [1, 2, 3])
        same(whole, torch.cat([of(r, 6).split([1, 2, 3])[rank] for r in RANKS]))


def check_messages_meet_in_order_whatever_their_tags(rank):
    for of, empty in each_kind():
        first = empty()
        second = empty()
        operations = [
            dist.P2POp(dist.isend, of(rank), (rank + 1) % 3, tag=1),
            dist.P2POp(dist.isend, of(rank + 3), (rank + 1) % 3, tag=2),
            dist.P2POp(dist.irecv, first, (rank - 1) % 3, tag=2),
            dist.P2POp(dist.irecv, second, (rank - 1) % 3, tag=1),
        ]
        for work in dist.batch_isend_irecv(operations) * 2:
            work.wait()
        same([first, second], [of((rank - 1) % 3), of((rank - 1) % 3 + 3)])


def check_shards_are_drawn_as_parts_of_one_tensor(rank):
    from torch.distributed import tensor

    mesh = dist.init_device_mesh("cuda", (3,))
    split = tensor.zeros(6, 2, device_mesh=mesh, placements=[tensor.Shard(0)])
    torch.manual_seed(0)
    torch.nn.init.normal_(split)
    torch.manual_seed(0)
    same(split.full_tensor(), torch.empty(6, 2, device="cuda").normal_())


def check_the_gpu_has_a_generator_of_its_own(rank):
    torch.manual_seed(0)
    order = torch.randperm(50)
    torch.manual_seed(0)
    state = torch.cuda.get_rng_state()
    dropped = torch.nn.functional.dropout(torch.ones(50, device="cuda"))
    same(torch.randperm(50), order)
    torch.cuda.set_rng_state(state)
    same(torch.nn.functional.dropout(torch.ones(50, device="cuda")), dropped)


def check_checkpointing_repeats_the_gpus_dropout(rank):
    from torch.utils.checkpoint import checkpoint

    for is_reentrant in (True, False):
        ones = torch.ones(50, device="cuda", requires_grad=True)
        dropped = checkpoint(torch.nn.Dropout(), ones, use_reentrant=is_reentrant)
        dropped.sum().backward()
        same(ones.grad, dropped.detach())


def check_a_move_copies_and_tensors_say_where_they_are(rank):
    on_host = torch.zeros(2)
    on_gpu = on_host.cuda().add_(1)
    assert (on_host.sum(), on_host.device.type, on_host.is_cuda) == (0, "cpu", False)
    assert (on_gpu.device, on_gpu.cuda() is on_gpu) == (torch.device("cuda", rank), True)
    assert (torch.cuda.device_count(), dist.get_backend()) == (3, "nccl")
    torch.save(on_gpu, file := io.BytesIO())
    same(torch.load(io.BytesIO(file.getvalue()), map_location="cuda"), on_gpu)
    torch.save(torch.ones(2, 4), file := io.BytesIO())
    columns = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[:, :2]
    assert not columns.is_cuda and columns.cuda().is_contiguous()


def check_mixed_precision_with_a_fused_optimizer(rank):
    layer = torch.nn.Linear(2, 2).cuda()
    before = layer.weight.detach().clone()
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0**16)
    was_skipped = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            out = layer(torch.ones(2, device="cuda"))
        scaler.scale(out.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        was_skipped.append(torch.equal(layer.weight, before))
    assert (out.dtype, was_skipped) == (torch.float16, [True, False])


def check_autocast_keeps_in_fp32_what_cudas_does(rank):
    class Identity(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(_, tensor):
            return tensor

    large = torch.full((100,), 1000.0, device="cuda", dtype=torch.float16, requires_grad=True)
    with torch.autocast("cuda"):
        total = large.sum()
        found = [large.log_softmax(0), large.pow(2), Identity.apply(large), total]
        found.append(torch.nn.LayerNorm(100).cuda().half()(large.float()))
    assert {each.dtype for each in found} == {torch.float32} and total == 100_000
    same(torch.autograd.grad(total, large)[0], torch.ones_like(large))


def check_what_is_made_on_the_gpu_shares_nothing_with_the_host(rank):
    array = torch.zeros(2).numpy()
    torch.as_tensor(array, device="cuda").add_(1)
    with torch.device("cuda"):
        weight = torch.nn.Linear(2, 2).weight
    copy = weight.detach().cpu()
    weight.data += 1
    assert weight.is_cuda and not array.any() and not torch.equal(copy, weight.cpu())


def check_fsdp_gives_one_state_dict_with_and_without_offloading(rank):
    from torch.distributed import fsdp

    sharded = fsdp.FullyShardedDataParallel
    on_host = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    for offloads, uses_own_parameters in product((False, True), repeat=2):
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 4)
        expected = {name: value - 1 for name, value in layer.state_dict().items()}
        options = {"cpu_offload": fsdp.CPUOffload(offloads), "use_orig_params": uses_own_parameters}
        model = sharded(layer, device_id=rank, **options)
        model(torch.ones(4, device="cuda")).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        with sharded.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, on_host):
            torch.testing.assert_close(dict(model.state_dict()), {} if rank else expected)


def check_futures_hooks_and_kernels_that_only_a_gpu_has(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    own = torch.zeros(1, device="cuda")
    work = dist.reduce_scatter_tensor(own, torch.ones(3, device="cuda"), async_op=True)
    assert work.get_future().wait()[0] == own == 3
    whole = torch.zeros(3, device="cuda").to(torch.float8_e4m3fn)
    dist.all_gather_into_tensor(whole, (own + rank).to(whole.dtype))
    assert whole.tolist() == [3, 4, 5]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(), [rank])
    model.register_comm_hook(None, bf16_compress_hook)
    model(own * rank).backward()
    assert model.module.weight.grad == 3
    torch.optim.AdamW(model.parameters(), capturable=True).step()
    assert torch.histc(torch.tensor([0, 1, 1], device="cuda"), 2, 0, 1).tolist() == [1, 2]


def check_a_compiled_package_may_be_imported_and_never_called(rank):
    from apex.normalization import fused_rms_norm

    with pytest.raises(CannotPretend, match=r"apex\.normalization\.fused_rms_norm was called"):
        fused_rms_norm(torch.ones(2))
    try:
        import apex
    except ImportError:
        apex = None
    assert apex is None and find_spec("apex") is None
    assert find_spec("flash_attn") and metadata.version("flash-attn").startswith("2.")


def check_flash_attention_gathers_rows_and_sums_their_gradients(rank):
    from flash_attn.utils.distributed import all_gather

    own = torch.full((1, 2), float(rank), device="cuda", requires_grad=True)
    whole = all_gather(own, dist.group.WORLD)
    (whole * whole.detach() * (rank + 1)).sum().backward()
    assert whole.tolist() == [[each, each] for each in RANKS]
    assert own.grad.tolist() == [[6 * rank] * 2]


def check_a_cuda_graph_is_refused(rank):
    with pytest.raises(CannotPretend, match="CUDA graph"):
        torch.cuda.CUDAGraph()


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}


def run_checks(rank, folder):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", timedelta(seconds=20), 3, rank)
    errors = dict.fromkeys(CHECKS, "")
    for name, check in CHECKS.items():
        try:
            check(rank)
        except BaseException:
            errors[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(errors))
    dist.barrier()


if __name__ == "__main__":
    os.environ.update(LOCAL_WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    pretend_gpus(has_limits=True)
    torch.multiprocessing.start_processes(run_checks, sys.argv[1:], 3, start_method="fork")
