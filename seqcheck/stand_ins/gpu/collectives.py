"""NCCL, played by gloo, with what gloo lacks or does otherwise.

gloo reads a strided tensor as if it were contiguous, wants equal shapes where NCCL counts elements,
and runs a group's collectives in any order. Collectives that C++ issues, for DDP's reducer and for
DTensor, are contiguous and even already.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from .patching import always, claim, note_use, put, translate, wrap, wrapping
from .placement import real_device

NCCL = "NCCL's collectives are gloo's"
_ASKED: dict[str, str] = {}
"""The backend that each group was asked to have, by the group's name."""
_UNFINISHED: dict[Any, Any] = {}
"""Each group's last collective, and every message that has not been waited for."""
_WRITTEN = {
    "broadcast": 1, "allreduce": 1, "allreduce_coalesced": 1, "reduce": 1, "gather": 1,
    "scatter": 1, "alltoall": 1, "alltoall_base": 1, "all_to_all_single": 1,
    "send": 0, "recv": 1, "recv_anysource": 1,
}  # fmt: skip
"""The methods of a group that need only contiguous tensors, and how many arguments they write."""


class PendingWork(dist.Work):  # type: ignore[misc]
    """gloo's works, and what is left to do once they are done. It may be waited for many times."""

    def __init__(self, works: list[Any], then: list[Callable[[], Any]], outputs: Any) -> None:
        super().__init__()
        self._last = works[-1]
        self._works = works
        self._then = then
        self._outputs = outputs if isinstance(outputs, list) else [outputs]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        # A second wait on gloo's send or receive would wait for a second message.
        while self._works:
            self._works.pop(0).wait(timeout)
        while self._then:
            self._then.pop(0)()
        _UNFINISHED.pop(id(self), None)
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works) and self.wait()

    def get_future(self) -> Any:
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def __getattr__(self, name: str) -> Any:
        return getattr(self._last, name)

    def _source_rank(self) -> int:
        return int(self._last._source_rank())


class NcclOptions:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()


def backend_of(group: Any = None) -> str:
    """Return the backend that the group would have on a GPU node."""
    return _ASKED.get((group or dist.group.WORLD).group_name, "nccl")


def finish_collectives(*_: Any, **__: Any) -> None:
    """Wait for every collective and message, as synchronising a GPU does."""
    while _UNFINISHED:
        _UNFINISHED.popitem()[1].wait()


def _dense(value: Any, then: list[Callable[[], Any]] | None = None) -> Any:
    """Return the tensors in a value, contiguous and outside autograd.

    For tensors that will be written, `then` is given the calls that copy them back.
    """
    if isinstance(value, (list, tuple)):
        return [_dense(item, then) for item in value]
    if not isinstance(value, torch.Tensor) or value.is_sparse:
        return value
    tensor = value.data  # It has a version counter of its own, as NCCL bumps none.
    dense = tensor.contiguous()
    if then is not None and dense is not tensor:
        then.append(partial(tensor.copy_, dense))
    return dense


def _premultiplied(given: Any, options: Any) -> Any:
    """Return the inputs of a reduction, scaled for a PREMUL_SUM, which then becomes a SUM."""
    operation = getattr(options, "reduceOp", None)
    if operation is None or operation.op != dist.ReduceOp.PREMUL_SUM:
        return given
    factor = operation.__getstate__()[1]
    options.reduceOp = dist.ReduceOp.SUM
    return [tensor * factor for tensor in given]


def _plain(written: int, real: Any, group: Any, then: list[Any], *args: Any, **kwargs: Any) -> Any:
    dense = [_dense(value, then if n < written else None) for n, value in enumerate(args)]
    scaled = _premultiplied(dense[0], args[-1])
    if scaled is not dense[0]:
        for tensor, product in zip(dense[0], scaled):
            tensor.copy_(product)
    return [real(group, *dense, **kwargs)]


def _flat(real: Any, group: Any, then: list[Any], output: Any, given: Any, *rest: Any) -> Any:
    """Gather into one tensor, or scatter one tensor's sum, by the number of elements."""
    (given,) = _premultiplied([_dense(given)], rest[0] if rest else None)
    # The input may be a part of the output, which NCCL allows.
    tensors = [_dense(output, then).view(-1), given.view(-1).clone()]
    if output.numel() >= given.numel() and output.element_size() == 1:  # gloo has no fp8.
        tensors = [tensor.view(torch.uint8) for tensor in tensors]
    return [real(group, *tensors, *rest)]


def _gather(real: Any, group: Any, then: list[Any], outputs: Any, inputs: Any, *rest: Any) -> Any:
    """Gather into a list. Tensors of uneven size are each broadcast by their rank, as in NCCL."""
    if isinstance(inputs, torch.Tensor):
        outputs = [outputs]
        inputs = [inputs]
    (parts,) = _dense(outputs, then)
    (given,) = _dense(inputs)
    parts = [part.view(-1) for part in parts]
    if len({len(part) for part in parts}) == 1:
        return [real(group, [parts], [given.view(-1)], *rest)]
    parts[group.rank()].copy_(given.view(-1))
    return [_GLOO["broadcast"](group, part, rank) for rank, part in enumerate(parts)]


def _scatter_sum(_: Any, group: Any, then: list[Any], outputs: Any, inputs: Any, *rest: Any) -> Any:
    """Reduce a list, of any sizes, and keep this rank's part."""
    parts = _premultiplied(_dense(inputs[0]), rest[0] if rest else None)
    joined = torch.cat([part.view(-1) for part in parts])
    own = joined.split([part.numel() for part in parts])[group.rank()]
    then.append(partial(outputs[0].data.copy_, own.view(outputs[0].shape)))
    options = dist.AllreduceOptions()
    if rest:
        options.reduceOp = rest[0].reduceOp
    return [_GLOO["allreduce"](group, [joined], options)]


def _exchange(_: Any, group: Any, then: list[Any], outputs: Any, inputs: Any, *rest: Any) -> Any:
    """Send each rank one tensor of a list, of any sizes."""
    sent = [tensor.numel() for tensor in inputs]
    sizes = [tensor.numel() for tensor in outputs]
    received = outputs[0].new_empty(sum(sizes))
    for output, part in zip(outputs, received.split(sizes)):
        then.append(partial(output.data.copy_, part.view(output.shape)))
    joined = torch.cat([tensor.view(-1) for tensor in _dense(inputs)])
    return [_GLOO["alltoall_base"](group, received, joined, sizes, sent)]


_GLOO = {
    name: getattr(dist.ProcessGroup, name) for name in ("broadcast", "allreduce", "alltoall_base")
}


def _as_nccl(name: str, issue: Callable[..., Any]) -> None:
    """Make a method of every group but gloo's own start its work through `issue`."""
    is_message = name in ("send", "recv", "recv_anysource")

    def method(real: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if backend_of(group) == "gloo":
            return real(group, *args, **kwargs)
        note_use(NCCL)
        if name in ("send", "recv"):  # NCCL ignores tags, and matches messages in their order.
            args = (*(*args, *kwargs.values())[:2], 0)
            kwargs = {}
        earlier = None if is_message else _UNFINISHED.pop(group.group_name, None)
        if earlier:
            earlier.wait()
        then: list[Any] = []
        works = issue(real, group, then, *args, **kwargs)
        if works[-1] is None:
            return None
        work = PendingWork(works, then, args[0])
        _UNFINISHED[id(work) if is_message else group.group_name] = work
        return work

    wrap(dist.ProcessGroup, name, method)


@contextmanager
def _one_by_one(group: Any = None, device: Any = None, async_ops: bool = False) -> Any:
    """Stand for the coalescing of collectives, which changes only their speed."""
    before = set(map(id, _UNFINISHED.values()))
    manager = dist.distributed_c10d._CoalescingManager()
    yield manager
    for work in list(_UNFINISHED.values()):
        if id(work) not in before:
            manager.append(work)
    if not async_ops:
        manager.wait()


def _scatter_sum_now(given: Any, operation: str, size: int, group: Any) -> Any:
    """The functional reduce-scatter. gloo's late write looks to checkpointing like a change."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, operation.upper())
    total = given.clone(memory_format=torch.contiguous_format)
    _GLOO["allreduce"](group, [total], options).wait()
    return total.chunk(size)[group.rank()].clone()


def _as_gloo(backend: Any) -> Any:
    return backend if backend == "fake" else "gloo"


def pretend_nccl() -> None:
    c10d = dist.distributed_c10d
    for name, written in _WRITTEN.items():
        _as_nccl(name, _exchange if name == "alltoall" else partial(_plain, written))
    for name in ("all_gather_single", "_allgather_base"):
        _as_nccl(name, _flat)
    for name in ("reduce_scatter_single", "_reduce_scatter_base"):
        _as_nccl(name, _flat)
    _as_nccl("allgather", _gather)
    _as_nccl("reduce_scatter", _scatter_sum)
    torch.library.impl("_c10d_functional::reduce_scatter_tensor", "CPU")(_scatter_sum_now)
    wrap(dist.ProcessGroup, "_get_backend", lambda real, group, on: real(group, real_device(on)))
    none = always(None)

    def noting_backend(position: int, real: Any, *args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("backend", args[position] if len(args) > position else None)
        group = real(*args, **kwargs)
        made = dist.group.WORLD if group is None else group
        if isinstance(made, dist.ProcessGroup):
            usual = "nccl" if group is None else backend_of()
            _ASKED[made.group_name] = str(asked or usual).lower()
        return group

    translate(c10d, "_new_group_with_tag", backend=_as_gloo, backend_options=none, device_id=none)
    wrap(c10d, "_new_group_with_tag", partial(noting_backend, 2))
    for home in (dist, c10d):
        translate(home, "init_process_group", backend=_as_gloo, pg_options=none, device_id=none)
        wrap(home, "init_process_group", partial(noting_backend, 0))
        translate(home, "barrier", device_ids=none)
        put(home, "_coalescing_manager", _one_by_one)
        claim(home, "get_backend", backend_of)
        claim(home, "is_nccl_available", always(True))
        home.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {"Options": NcclOptions})

        @wrapping(home, "destroy_process_group")
        def destroy(real: Any, *args: Any, **kwargs: Any) -> None:
            _UNFINISHED.clear()
            real(*args, **kwargs)

    os.register_at_fork(after_in_child=_UNFINISHED.clear)
