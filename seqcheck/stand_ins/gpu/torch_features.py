"""The parts of torch's own Python that are given a device, and must be given the CPU."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ...observer.imports import after_import
from .cuda_module import gpu_count
from .patching import (
    always,
    do_nothing,
    note_use,
    put,
    refuse,
    sees_gpus,
    translate,
    wrap,
    wrapping,
)
from .placement import AS_IT_IS, HOST, TRUE_HOST, names_gpu, real_device

CPU_AUTOCAST = "autocast is the CPU's, with the operations that a GPU's keeps in fp32"
_AUTOCAST = torch._C.DispatchKey.AutocastCPU
_IN_FP32 = (
    "acos", "asin", "cosh", "cumprod", "cumsum", "erfinv", "exp", "expm1", "group_norm",
    "layer_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2", "log_softmax.int",
    "logsumexp", "pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "rsqrt",
    "sinh", "softmax.int", "softplus", "sum", "sum.dim_IntList", "tan",
)  # fmt: skip
"""The operators that CUDA's autocast runs in fp32, and the CPU's does not."""


def _kind(device_type: Any) -> Any:
    return "cpu" if names_gpu(device_type) else device_type


def pretend_features() -> None:
    _pretend_mixed_precision()
    parallel = torch.nn.parallel
    none = always(None)
    translate(parallel.DistributedDataParallel, "__init__", device_ids=none, output_device=none)
    put(parallel.DistributedDataParallel, "_check_comm_hook", do_nothing)
    wrap(torch, "histc", _histogram)
    wrap(torch.Tensor, "histc", _histogram)
    put(torch.UntypedStorage, "cuda", lambda storage, *_, **__: storage)

    def uncaptured(defaults: dict[str, Any]) -> dict[str, Any]:
        return {**defaults, "capturable": False} if "capturable" in defaults else defaults

    translate(torch.optim.Optimizer, "__init__", defaults=uncaptured)

    @wrapping(parallel.DataParallel, "__init__")
    def data_parallel(real: Any, model: Any, module: Any, device_ids: Any = None, **_: Any) -> None:
        if len(device_ids or range(gpu_count())) > 1:
            refuse("DataParallel on several GPUs", "Start a rank for each, or give --gpus 1.")
        real(model, module)

    @wrapping(torch.serialization, "default_restore_location")
    def restore(real: Any, storage: Any, location: Any) -> Any:
        return real(storage, "cpu" if real_device(location) is AS_IT_IS else location)

    @wrapping(torch.serialization, "_get_restore_location")
    def restoring(real: Any, map_location: Any) -> Any:
        restore = real(map_location)

        def to_host(*args: Any) -> Any:
            storage = restore(*args)
            storage.would_be_on = HOST
            return storage

        return to_host if str(map_location) == "cpu" else restore

    @wrapping(torch, "compile")
    def uncompiled(real: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(torch.compiler, "set_stance"):  # It is new in torch 2.6.
            return real(*args, **{**kwargs, "disable": True})
        torch.compiler.set_stance("force_eager")
        return real(*args, **kwargs)

    after_import("torch.distributed.device_mesh", _pretend_mesh)
    after_import("torch.distributed.fsdp", _pretend_fsdp)
    after_import("torch.distributed.pipelining.stage", _pretend_stage)


def _product(real: Any, *args: Any, out_dtype: Any = None, **kwargs: Any) -> Any:
    """Multiply matrices, with the `out_dtype` that only a GPU's kernels take."""
    if out_dtype is None:
        return real(*args, **kwargs)
    with torch.autocast("cpu", enabled=False):
        return real(*(each.to(out_dtype) for each in args), **kwargs)


def _in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    halves = (torch.float16, torch.bfloat16)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        widened = (
            each.float() if getattr(each, "dtype", None) in halves else each for each in args
        )
        return operator(*widened, **kwargs)


def _histogram(real: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    """Count integers too, as only a GPU's kernel does. MoE routers count their experts so."""
    if values.is_floating_point():
        return real(values, *args, **kwargs)
    return real(values.double(), *args, **kwargs).to(values.dtype)


def _pretend_mixed_precision() -> None:
    for full_name in _IN_FP32:
        name, _, overload = full_name.partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        if not operator.has_kernel_for_dispatch_key(_AUTOCAST):
            torch.library.impl(f"aten::{full_name}", "AutocastCPU")(partial(_in_fp32, operator))
    for name in ("custom_fwd", "custom_bwd"):
        translate(torch.amp, name, device_type=_kind)

    @wrapping(torch.autocast, "__init__")
    def autocast(
        real: Any, scope: Any, device_type: Any, dtype: Any = None, *a: Any, **k: Any
    ) -> None:
        if names_gpu(device_type) and dtype is None and not torch.is_autocast_enabled("cpu"):
            dtype = torch.float16  # The CPU's default is bfloat16.
        real(scope, _kind(device_type), dtype, *a, **k)
        if names_gpu(device_type) and scope._enabled:
            note_use(CPU_AUTOCAST)

    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        wrap(torch, name, lambda real, device_type="cuda": real(_kind(device_type)))
    put(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype("cpu"))
    translate(torch.amp.GradScaler, "__init__", device=_kind)
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        wrap(torch, name, _product)


def _pretend_mesh(module: Any) -> None:
    mesh_class = module.DeviceMesh

    @wrapping(mesh_class, "__init__")
    def make(real: Any, mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        real_device(device_type)
        real(mesh, _kind(device_type), *args, **kwargs)

    # Before torch 2.9 it is a plain attribute, which tells everyone the truth.
    if isinstance(getattr(mesh_class, "device_type", None), property):
        kind = mesh_class.device_type.fget
        mesh_class.device_type = property(
            lambda mesh: "cuda" if sees_gpus(2) and kind(mesh) == "cpu" else kind(mesh)
        )


def _pretend_fsdp(module: Any) -> None:
    translate(module.FullyShardedDataParallel, "__init__", device_id=lambda _: real_device("cuda"))
    put(module._init_utils, "_check_module_states_for_sync_module_states", do_nothing)
    torch.cpu.Stream.synchronize = do_nothing

    @wrapping(module._flat_param.FlatParamHandle, "flat_param_to")
    def move(real: Any, handle: Any, device: Any, **kwargs: Any) -> None:
        """FSDP frees a parameter's memory once it has moved it, so the move must be a copy."""
        real(handle, "cuda" if device is handle.device else TRUE_HOST, **kwargs)


def _pretend_stage(module: Any) -> None:
    translate(module._PipelineStageBase, "__init__", device=real_device)
