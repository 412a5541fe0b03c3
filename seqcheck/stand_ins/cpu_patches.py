"""The registry of stand-ins: everything that is replaced so that GPU libraries run on CPU ranks.

A stand-in replaces plumbing and never the code under test. A GPU needs only those for an older
Python and for kernels that Megatron's model lacks there. Each stand-in is a plain function that
`seqcheck script` can paste, and has a description that every result which relied on it carries. The
`for_*` functions apply what a library needs, once, and return the descriptions. `setup` turns
descriptions into the calls for a recipe.
"""

import builtins
import linecache
import os
import sys
import typing
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.core.observation import Recipe
from seqcheck.stand_ins import device
from seqcheck.stand_ins.flash_attention_kernels import use_plain_flash_kernels

PRETENDED_GPUS = "this is a rehearsal: the GPUs are pretended, and the CPU and gloo do all the work"
FLASH_KERNELS = "flash attention's kernels are plain torch, under transformers' real flash path"
FLASH_ATTENTION = "for flat batches the model claims to have flash attention, and is not run"
NO_TRITON = "trl 1.15 trains only with Triton, so its batches are collated and no model is run"
MESH = "Accelerate is told that the CPU ranks are GPUs on gloo, as it gives CPUs no device mesh"
SDPA_FOR_FLASH = "sdpa takes the place of the flash attention that the Accelerate config names"
BF16 = "transformers is told that the CPU ranks are GPUs that have bf16"
RING_ATTENTION = "torch's ring attention calls the CPU's attention kernel, in place of a GPU's"
PADDED_RING_ATTENTION = f"{RING_ATTENTION}, and pads its log-sum-exp in fp32 as that one does"
NO_SHARED_MEMORY = "DeepSpeed's shared-memory collectives are off, so gloo moves all data"
ULYSSES_GATHER = (
    "the Ulysses adapter's all_gather is a broadcast from each rank, since gloo takes no "
    "uneven lengths"
)
ULYSSES_SHARDS = "its shards are made contiguous, as the copy from a GPU makes them"
NEWER_PYTHON = (
    "for Megatron, Python 3.11 is given typing.override, and a warnings.warn that ignores "
    "skip_file_prefixes"
)
CUDA_IS_CPU = "the current CUDA device is the CPU, and `.cuda()` moves nothing"
FAKE_TRITON = "Megatron imports a fake Triton, whose kernels never run"
THD_INDEX = "TransformerEngine's THD index is seqcheck's own, so that kernel itself is not tested"
CUDA_FOR_MODEL = (
    "what Megatron's model allocates on CUDA goes to the CPU, its CUDA streams and the "
    "generator under its RNG tracker do nothing, and what it would compile runs uncompiled"
)
PLAIN_ATTENTION = "for packed rows and under CP, TransformerEngine's attention is plain torch"
PLAIN_NORM = "torch's norm is marked for sequence parallelism, as TransformerEngine's is"
PLAIN_MAMBA = "mamba_ssm's convolution, scan and gated norm are plain torch"


def claim_bf16() -> None:
    """Tell transformers that it has GPUs with bf16. It refuses bf16 on several CPU ranks."""
    from transformers import training_args

    training_args.is_torch_bf16_gpu_available = lambda: True


def claim_gpus() -> None:
    """Tell Accelerate, for the life of the process, that its ranks are GPUs on gloo.

    Accelerate gives CPU ranks no device mesh.
    """
    from accelerate import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", ACCELERATE_BYPASS_DEVICE_MAP="true")


def claim_flash_attention(model: Any, name: str) -> None:
    """Switch a built model to flash attention. On the CPU, it refuses to be built with that."""
    model.config._attn_implementation = name


def run_ring_attention_on_cpu(fp32_block: int = 1) -> None:
    """Register the CPU's attention kernel with torch's ring attention, which knows only GPU
    kernels.

    In fp32, the log-sum-exp is padded to a multiple of `fp32_block` queries.
    """
    import torch
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.experimental._context_parallel import _attention as ring

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

    def padding(query: Any, *args: Any, **kwargs: Any) -> Any:
        out, sums = kernel(query, *args, **kwargs)
        more = -sums.shape[2] % fp32_block if query.dtype == torch.float32 else 0
        return out, torch.nn.functional.pad(sums, (0, more))

    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        mesh = args[0].device_mesh
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        local = {k: v._local_tensor if isinstance(v, DTensor) else v for k, v in given.items()}
        if op is kernel:
            results = ring._templated_ring_attention(mesh.get_group(), 2, padding, **local)
        else:
            results = ring._templated_ring_attention_backward(
                mesh.get_group(), 2, op, grad_out_name="grad_out", **local
            )
        return tuple(DTensor.from_local(r, mesh, [Shard(2)], run_check=False) for r in results)

    ring.custom_ops.update({kernel: handle, backward: handle})


def disable_shared_memory_collectives() -> None:
    """Make DeepSpeed move all data through gloo.

    Its shared-memory collectives take minutes to build, and an interrupted build leaves a lock that
    hangs later runs.
    """
    import deepspeed
    import torch.distributed as dist

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    gather = dist.all_gather_into_tensor

    def gather_outside_autograd(
        output_tensor: Any, input_tensor: Any, *rest: Any, **options: Any
    ) -> Any:
        # Unlike NCCL, gloo copies into views of the output, which autograd forbids for weights.
        return gather(output_tensor.detach(), input_tensor.detach(), *rest, **options)

    dist.all_gather_into_tensor = gather_outside_autograd


def gather_by_broadcast() -> None:
    """Replace the Ulysses adapter's `all_gather` with one broadcast from each rank.

    The adapter gathers tensors of uneven length, which NCCL can do and gloo cannot.
    """
    import torch.distributed as dist
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    def all_gather(outputs: list[Any], tensor: Any, group: Any = None, **_: Any) -> None:
        for index, output in enumerate(outputs):
            source = index if group is None else dist.get_global_rank(group, index)
            if source == dist.get_rank():
                output.copy_(tensor.reshape(output.shape))
            dist.broadcast(output, source, group=group)

    class Patched(SimpleNamespace):
        def __getattr__(self, name: str) -> Any:
            return getattr(self.module, name)

    ulysses_sp.dist = Patched(module=ulysses_sp.dist, all_gather=all_gather)


def make_shards_contiguous() -> None:
    """Make the Ulysses adapter's shards contiguous, as its copy from a GPU to the CPU would."""
    import torch
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

    def copied(adapter: Any) -> dict[str, Any]:
        batch = next_batch(adapter)
        return {k: v.contiguous() if torch.is_tensor(v) else v for k, v in batch.items()}

    next_batch = UlyssesSPDataLoaderAdapter.__next__
    UlyssesSPDataLoaderAdapter.__next__ = copied


def add_typing_override() -> None:
    """Give Python 3.11 `typing.override`, and a `warnings.warn` that takes `skip_file_prefixes`.

    Both are new in Python 3.12. megatron-core has used `override` since 0.17.1.
    """
    if not hasattr(typing, "override"):
        typing.override = lambda method: method  # type: ignore[attr-defined]
        real = warnings.warn

        def warn(text: Any, kind: Any = None, stacklevel: int = 1, *rest: Any, **more: Any) -> None:
            more.pop("skip_file_prefixes", None)
            real(text, more.pop("category", kind), stacklevel + 1, *rest, **more)

        warnings.warn = warn  # type: ignore[assignment]


def treat_cpu_as_cuda() -> None:
    """Make the CPU the current CUDA device, on which Megatron puts every batch."""
    import torch

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_, **__: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)


def run_megatron_models_on_cpu() -> None:
    """Send CUDA allocations to the CPU, and turn off CUDA's streams, its generator and
    compiling."""
    import torch
    from megatron.core import tensor_parallel

    def on_cpu(make: Callable[..., Any]) -> Callable[..., Any]:
        def made(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> Any:
            return make(*args, device="cpu" if "cuda" in str(device) else device, **kwargs)

        return made

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    # RoPE's cache is keyed by the device's index.
    torch.cuda.current_device = lambda: 0 if "cached" in sys._getframe(1).f_code.co_name else "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    stream = SimpleNamespace(synchronize=lambda: None, wait_stream=lambda _: None)
    torch.cuda.current_stream = lambda *_: stream
    # Only the generator is replaced. The tracker is real, and raises unless it has been seeded.
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.zeros(0)
    tensor_parallel.random._set_cuda_rng_state = lambda *_, **__: None
    torch.compiler.set_stance("force_eager")


def fake_triton() -> None:
    """Give Megatron's own import statements a mock of Triton.

    The mock stays out of `sys.modules`, where it would break torch.
    """
    real_import = builtins.__import__
    fake = MagicMock(__version__="3.0.0")

    def importing(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
        importer = (globals or {}).get("__name__", "")
        if name.partition(".")[0] == "triton" and importer.startswith("megatron."):
            caller = sys._getframe(1)
            # An indented import stands in a `try`, and Megatron copes with its failure.
            if not linecache.getline(caller.f_code.co_filename, caller.f_lineno).startswith(" "):
                return fake
        return real_import(name, globals, *args, **kwargs)

    builtins.__import__ = importing


def replace_thd_kernel() -> None:
    """Replace the TransformerEngine kernel that cuts packed batches for CP. It needs a GPU."""
    from megatron.core import utils

    utils.tex = SimpleNamespace(thd_get_partitioned_indices=thd_indices)
    utils.is_te_min_version = lambda *_, **__: True


def thd_indices(cu_seqlens: Any, total: int, size: int, rank: int) -> Any:
    """Return the indices of the tokens that a CP rank holds, when each document is cut in a zigzag.

    Like the real kernel, this does not check that the boundaries can be cut.
    """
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
    local = cu_seqlens.long() // size
    slots = torch.arange(total // size, device=cu_seqlens.device)
    # The kernel never compares a slot with the last boundary.
    document = torch.searchsorted(local[1:-1], slots, right=True)
    half = local.diff()[document] // 2
    offset = slots - local[document]
    chunk = torch.where(offset < half, rank, 2 * (size - 1) - rank)
    return (offset + local[document] * size + half * chunk).int()


_MEGATRON_KERNELS = "seqcheck.stand_ins.megatron_kernels"
"""Named and not imported, since that module imports torch."""
_CALLS = {
    MESH: Recipe.of(claim_gpus),
    BF16: Recipe.of(claim_bf16),
    RING_ATTENTION: Recipe.of(run_ring_attention_on_cpu),
    # In fp32 a GPU runs the memory-efficient kernel, which pads its log-sum-exp to 32 queries.
    PADDED_RING_ATTENTION: Recipe.of(run_ring_attention_on_cpu, fp32_block=32),
    FLASH_KERNELS: Recipe.of(use_plain_flash_kernels),
    NO_SHARED_MEMORY: Recipe.of(disable_shared_memory_collectives),
    ULYSSES_GATHER: Recipe.of(gather_by_broadcast),
    ULYSSES_SHARDS: Recipe.of(make_shards_contiguous),
    CUDA_IS_CPU: Recipe.of(treat_cpu_as_cuda),
    FAKE_TRITON: Recipe.of(fake_triton),
    THD_INDEX: Recipe.of(replace_thd_kernel),
    CUDA_FOR_MODEL: Recipe.of(run_megatron_models_on_cpu),
    PLAIN_MAMBA: Recipe(_MEGATRON_KERNELS, "use_plain_mamba_kernels", {}),
    PLAIN_NORM: Recipe(_MEGATRON_KERNELS, "mark_norms_for_sequence_parallel", {}),
}
"""The registry: the call that applies each stand-in. One that a driver builds in has no entry."""


def setup(described: Iterable[str]) -> tuple[Recipe, ...]:
    """Return the calls that apply a spec's `stand_ins`, for `Recipe.after`."""
    return tuple(_CALLS[text] for text in described if text in _CALLS)


@cache
def apply(description: str) -> tuple[str, ...]:
    """Apply a stand-in, at most once in a process, and return its description for `stand_ins`."""
    _CALLS[description]()
    return (description,)


def _apply_on_cpu(description: str) -> tuple[str, ...]:
    return apply(description) if device.on_cpu() else ()


def for_ring_attention() -> tuple[str, ...]:
    import torch

    try:
        return _apply_on_cpu(PADDED_RING_ATTENTION if device.rehearsing() else RING_ATTENTION)
    except (ImportError, AttributeError):
        raise Unsupported(f"CP cannot be run on CPU with torch {torch.__version__}.") from None


def for_flash_attention() -> tuple[str, ...]:
    return _apply_on_cpu(FLASH_KERNELS)


def for_deepspeed() -> tuple[str, ...]:
    if device.rehearsing():
        from seqcheck.stand_ins.rehearsal import tell_deepspeed

        tell_deepspeed()
    return _apply_on_cpu(NO_SHARED_MEMORY)


def for_ulysses() -> tuple[str, ...]:
    return for_deepspeed() + _apply_on_cpu(ULYSSES_GATHER) + _apply_on_cpu(ULYSSES_SHARDS)


def for_megatron() -> tuple[str, ...]:
    """Call this before Megatron is imported."""
    add_typing_override()
    python = (NEWER_PYTHON,) if sys.version_info < (3, 12) else ()
    cuda = () if device.rehearsing() else _apply_on_cpu(CUDA_IS_CPU)
    return python + cuda + (() if find_spec("triton") else _apply_on_cpu(FAKE_TRITON))


def for_megatron_models() -> tuple[str, ...]:
    return _apply_on_cpu(CUDA_FOR_MODEL)


def for_thd_cut() -> tuple[str, ...]:
    from megatron.core import utils

    if not device.on_cpu() and getattr(utils, "tex", None) is None:
        raise Unsupported("On a GPU, Megatron's CP cut needs TransformerEngine. Install it.")
    return _apply_on_cpu(THD_INDEX)


def for_dataset_helpers() -> tuple[str, ...]:
    """Load Megatron's compiled dataset helpers from a wheel, if the checkout has only their C++."""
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
