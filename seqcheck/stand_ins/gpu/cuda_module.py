"""`torch.cuda` and `torch.accelerator`, as they answer on a node of A100s."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from .collectives import finish_collectives
from .nvidia_smi import GPU_NAME
from .patching import PRETENCE, always, claim, do_nothing, put, refuse
from .placement import DEVICE, use_gpu

_MEMORY = 80 << 30
_PROPERTIES = SimpleNamespace(
    name=GPU_NAME,
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 << 10,
    L2_cache_size=40 << 20,
    warp_size=32,
    clock_rate=1_410_000,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
    regs_per_multiprocessor=65_536,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="0",
)
_IDLE = (
    "empty_cache", "ipc_collect", "set_stream", "reset_peak_memory_stats",
    "reset_accumulated_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached",
    "set_per_process_memory_fraction", "set_sync_debug_mode", "_set_allocator_settings",
    "_record_memory_history", "_dump_snapshot",
)  # fmt: skip
_COUNTERS = (
    "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
    "memory_cached", "max_memory_cached", "device_memory_used", "memory_usage", "utilization",
    "temperature", "power_draw", "clock_rate",
)  # fmt: skip


class PretendedEvent:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Any) -> float:
        return float(1000 * (end._time - self._time))

    wait = synchronize = do_nothing
    query = always(True)


class PretendedStream:
    """A stream, whose work is always done already, since the CPU does it at once."""

    cuda_stream = stream_id = priority = 0
    __init__ = __exit__ = wait_event = wait_stream = synchronize = do_nothing
    query = always(True)
    priority_range = staticmethod(always((0, -1)))

    @property
    def device(self) -> Any:
        return DEVICE("cuda", PRETENCE.current)

    def __enter__(self) -> Any:
        return self

    def record_event(self, event: Any = None) -> Any:
        event = event or PretendedEvent()
        event.record()
        return event


class GpuScope:
    """`torch.cuda.device`, which makes a GPU the current one inside a `with` block."""

    def __init__(self, device: Any) -> None:
        self.idx = _index_of(device)

    def __enter__(self) -> None:
        self._outer = PRETENCE.current
        if self.idx >= 0:
            _set_device(self.idx)

    def __exit__(self, *_: Any) -> None:
        PRETENCE.current = self._outer


class RefusedGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        refuse("A CUDA graph", "Its replay would compute nothing. Turn CUDA graphs off.")


def gpu_count() -> int:
    """Return the number that was asked for, or else one for each of this node's ranks."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return int(PRETENCE.gpus or os.environ.get("LOCAL_WORLD_SIZE", 1))
    listed = len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
    return int(min(listed, PRETENCE.gpus or listed))


def _index_of(device: Any) -> int:
    if isinstance(device, GpuScope):
        return device.idx
    index = device if device is None or isinstance(device, int) else DEVICE(device).index
    return int(PRETENCE.current if index is None else index)


def _set_device(device: Any) -> None:
    index = _index_of(device)
    # A launcher that does not say how many ranks it started has as many GPUs as they take.
    is_counted = PRETENCE.gpus or "CUDA_VISIBLE_DEVICES" in os.environ
    if is_counted and index >= gpu_count():
        raise RuntimeError(
            f"CUDA error: invalid device ordinal {index}. --gpus or CUDA_VISIBLE_DEVICES gives "
            f"only {gpu_count()}."
        )
    use_gpu()
    if index >= 0:
        PRETENCE.current = index


@contextmanager
def _no_scope(*_: Any, **__: Any) -> Iterator[None]:
    yield


def pretend_cuda_module() -> None:
    cuda = torch.cuda
    answers = {
        "current_device": use_gpu,
        "current_device_index": use_gpu,
        "init": use_gpu,
        "_lazy_init": do_nothing,
        "_lazy_call": lambda call, **_: call(),
        "set_device": _set_device,
        "set_device_index": _set_device,
        "synchronize": finish_collectives,
        "get_device_properties": always(_PROPERTIES),
        "get_device_name": always(_PROPERTIES.name),
        "get_device_capability": always((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_arch_list": always(["sm_80"]),
        "is_bf16_supported": always(True),
        "is_current_stream_capturing": always(False),
        "can_device_access_peer": always(True),
        "mem_get_info": always((_MEMORY, _MEMORY)),
        "get_memory_info": always((_MEMORY, _MEMORY)),
        "memory_stats": lambda *_, **__: defaultdict(int),
        "memory_summary": always(""),
        "memory_snapshot": always([]),
        "_snapshot": always({}),
        "cudart": always(SimpleNamespace(cudaProfilerStart=always(0), cudaProfilerStop=always(0))),
        "current_stream": always(PretendedStream()),
        "default_stream": always(PretendedStream()),
        "stream": _no_scope,
        "StreamContext": PretendedStream,
        "Stream": PretendedStream,
        "ExternalStream": PretendedStream,
        "Event": PretendedEvent,
        "device": GpuScope,
        "device_index": GpuScope,
        **dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables"), RefusedGraph),
        **dict.fromkeys(_IDLE, do_nothing),
        **dict.fromkeys(_COUNTERS, always(0)),
    }
    for home in (cuda, cuda.memory, cuda.streams, cuda.graphs):
        for name in answers.keys() & vars(home).keys():
            put(home, name, answers[name])
    accelerator = getattr(torch, "accelerator", SimpleNamespace())  # It is new in torch 2.6.
    for name in answers.keys() & vars(accelerator).keys():
        claim(accelerator, name, answers[name])
    for home in (cuda, accelerator):
        put(home, "is_available", always(False))  # torch must leave any real GPU alone.
        claim(home, "is_available", lambda: gpu_count() > 0)
        claim(home, "device_count", gpu_count)
    claim(cuda, "is_initialized", lambda: PRETENCE.used_by == os.getpid())
    claim(accelerator, "current_accelerator", always(DEVICE("cuda")))
    claim(torch._C, "_get_accelerator", always(DEVICE("cuda")))
    claim(torch._utils, "_get_available_device_type", always("cuda"))
    claim(torch.backends.cuda, "is_built", always(True))
    device_module = getattr(torch, "get_device_module", None)
    claim(torch, "get_device_module", lambda device=None: device_module(device or "cuda"))  # type: ignore[misc]
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        put(cuda.nvtx, name, do_nothing)
    for name in ("start", "stop"):
        put(cuda.profiler, name, do_nothing)
    torch.autograd.profiler.emit_nvtx = PretendedStream
    put(cuda.nccl, "version", always((2, 27, 5)))
    torch.version.cuda = torch.version.cuda or "12.8"
