"""Everything that is replaced so that GPU libraries run on CPU ranks.

A stand-in replaces device plumbing and never the code under test. Each has a description,
which every result that relied on it carries. On a GPU none is put in force.
"""

import builtins
import linecache
import os
import sys
import typing
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.targets import device

FLASH_ATTENTION = "for flat batches the model claims to have flash attention, and is not run"
NO_TRITON = "trl 1.15 trains only with Triton, so its batches are collated and no model is run"
MESH = "Accelerate is told that the CPU ranks are GPUs on gloo, as it gives CPUs no device mesh"
SDPA_FOR_FLASH = "sdpa takes the place of the flash attention that the Accelerate config names"
BF16 = "transformers is told that the CPU ranks are GPUs that have bf16"


def claim_bf16() -> None:
    from transformers import training_args

    training_args.is_torch_bf16_gpu_available = lambda: True


def claim_gpus() -> None:
    """See MESH. It lasts as long as the process, so only a rank calls it."""
    from accelerate import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", ACCELERATE_BYPASS_DEVICE_MAP="true")


@cache
def for_ring_attention() -> tuple[str, ...]:
    """torch's CP knows the GPU attention kernels. Give the CPU's to the same ring."""
    if not device.on_cpu():
        return ()
    import torch
    from torch.distributed.tensor import DTensor, Shard

    try:
        from torch.distributed.tensor.experimental._context_parallel import _attention as ring

        handlers = ring.custom_ops
    except (ImportError, AttributeError):
        raise Unsupported(f"CP cannot be run on CPU with torch {torch.__version__}.") from None
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        mesh, names = args[0].device_mesh, [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        local = {k: v._local_tensor if isinstance(v, DTensor) else v for k, v in given.items()}
        if op is kernel:
            results = ring._templated_ring_attention(mesh.get_group(), 2, op, **local)
        else:
            results = ring._templated_ring_attention_backward(
                mesh.get_group(), 2, op, grad_out_name="grad_out", **local
            )
        return tuple(DTensor.from_local(r, mesh, [Shard(2)], run_check=False) for r in results)

    handlers.update({kernel: handle, backward: handle})
    return ("torch's ring attention calls the CPU's attention kernel, in place of a GPU's",)


def claim_flash_attention(model: Any) -> None:
    model.config._attn_implementation = "flash_attention_2"


@cache
def for_deepspeed() -> tuple[str, ...]:
    if not device.on_cpu():
        return ()
    import deepspeed

    # Building it takes minutes, and an interrupted build leaves a lock that hangs later runs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return ("DeepSpeed's shared-memory collectives are off, so gloo moves all data",)


@cache
def for_ulysses() -> tuple[str, ...]:
    if not device.on_cpu():
        return ()
    import torch
    import torch.distributed as dist
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    def all_gather(outputs: list[Any], tensor: Any, group: Any = None, **_: Any) -> None:
        for index, output in enumerate(outputs):
            source = index if group is None else dist.get_global_rank(group, index)
            if source == dist.get_rank():
                output.copy_(tensor.reshape(output.shape))
            dist.broadcast(output, source, group=group)

    def copied(adapter: Any) -> dict[str, Any]:
        batch = next_batch(adapter)
        return {k: v.contiguous() if torch.is_tensor(v) else v for k, v in batch.items()}

    ulysses_sp.dist = _Patched(ulysses_sp.dist, all_gather=all_gather)
    next_batch = ulysses_sp.UlyssesSPDataLoaderAdapter.__next__
    ulysses_sp.UlyssesSPDataLoaderAdapter.__next__ = copied
    return (
        *for_deepspeed(),
        "the Ulysses adapter's all_gather is a broadcast from each rank, since gloo takes no "
        "uneven lengths",
        "its shards are made contiguous, as the copy from a GPU makes them",
    )


class _Patched:
    """A module as one importer sees it, with some names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@cache
def for_megatron() -> tuple[str, ...]:
    """Call this before Megatron is imported."""
    import torch

    if not hasattr(typing, "override"):  # used from 0.17.1, and new in Python 3.12
        typing.override = lambda method: method  # type: ignore[attr-defined]
    if not device.on_cpu():
        return ()
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_, **__: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    described = ["the current CUDA device is the CPU, and `.cuda()` moves nothing"]
    if find_spec("triton") is None:
        _fake_for_megatron("triton")
        described.append("Megatron imports a fake Triton, whose kernels never run")
    return tuple(described)


def _fake_for_megatron(package: str) -> None:
    """torch breaks on a fake in sys.modules, so only Megatron's own import statements get one."""
    real_import, fake = builtins.__import__, MagicMock(__version__="3.0.0")

    def importing(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        importer = (globals or {}).get("__name__", "")
        if name.partition(".")[0] == package and importer.startswith("megatron."):
            caller = sys._getframe(1)
            # An indented import stands in a `try`, and Megatron copes with its failure.
            if not linecache.getline(caller.f_code.co_filename, caller.f_lineno).startswith(" "):
                return fake
        return real_import(name, globals, *args, **kwargs)

    builtins.__import__ = importing


@cache
def for_thd_cut() -> tuple[str, ...]:
    from megatron.core import utils

    if getattr(utils, "tex", None) is not None:
        return ()
    if not device.on_cpu():
        raise Unsupported("On a GPU, Megatron's CP cut needs TransformerEngine. Install it.")
    utils.tex = SimpleNamespace(thd_get_partitioned_indices=thd_indices)
    utils.is_te_min_version = lambda *_, **__: True
    return ("TransformerEngine's THD index is seqcheck's own, so that kernel itself is not tested",)


def thd_indices(cu_seqlens: Any, total: int, size: int, rank: int) -> Any:
    """The per-document zigzag as the kernel computes it, which does not check the boundaries."""
    import torch

    if (
        cu_seqlens is None
        or cu_seqlens.dim() != 1
        or cu_seqlens.dtype != torch.int32
        or total % (2 * size)
    ):
        raise RuntimeError(
            "the THD index needs 1-D int32 boundaries, and a total that 2 * cp divides"
        )
    local, slots = cu_seqlens.long() // size, torch.arange(total // size)
    document = (torch.searchsorted(local, slots, right=True) - 1).clamp(max=len(local) - 2)
    half, offset = local.diff()[document] // 2, slots - local[document]
    chunk = torch.where(offset < half, rank, 2 * (size - 1) - rank)
    return (offset + local[document] * size + half * chunk).int()


def for_dataset_helpers() -> tuple[str, ...]:
    """A checkout holds these helpers as C++ source. Use those of an installed or pinned wheel."""
    name = "megatron.core.datasets.helpers_cpp"
    if find_spec(name) is not None:
        return ()
    for folder in sys.path:
        spec = PathFinder.find_spec(name, [f"{folder}/megatron/core/datasets"])
        if spec is not None and spec.loader is not None:
            sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
            return (
                "the datasets' compiled helpers are a wheel's, since the checkout's are not built",
            )
    raise CannotCheck(
        "The checkout's dataset helpers are not built. Run `make` in megatron/core/datasets, or "
        "borrow a wheel's: --with megatron-core==VERSION."
    )
