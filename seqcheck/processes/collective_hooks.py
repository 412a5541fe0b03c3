"""Reports every collective that a rank issues to the controller, before the backend sees it.

The methods of `ProcessGroup` are wrapped, so every group is covered whatever backend it names.
Nothing waits for an answer: the code under test runs, blocking or not, exactly as it would.
Collectives that C++ issues by itself (DDP's reducer, DTensor) pass unseen.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch.distributed as dist

from seqcheck.processes.collective_checker import CollectiveCall, Event, TensorMeta, Wait
from seqcheck.stand_ins import device, misplaced
from seqcheck.stand_ins.gpu.collectives import backend_of

_WRAPPERS = (
    "torch/distributed/", "torch/utils/", "torch/_dynamo/", "torch/overrides.py", "deepspeed/comm/",
    "seqcheck/stand_ins/", __file__,
)  # fmt: skip
"""Files that only pass a collective on. A call is reported at the first line outside them."""
_CallFields = dict[str, Any]


def _meta(tensor: Any) -> TensorMeta:
    # Axes of one element move no byte, so [1, n] and [n] are the same message.
    return tuple(n for n in tensor.shape if n != 1), str(tensor.dtype)[6:]


def _flatten(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    return [tensor for item in value for tensor in _flatten(item)]


def _in_place(tensors: Any, *_: Any) -> _CallFields:
    """Describe a collective whose tensors must have the same shape on every member."""
    tensors = _flatten(tensors)
    fields: _CallFields = {"tensors": tuple(map(_meta, tensors))}
    for tensor in tensors:
        if not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
            fields["strides"] = tensor.stride()
            fields["has_gaps"] = not tensor.permute(order).is_contiguous()
    return fields


def _flat(output: Any, input: Any, *_: Any) -> _CallFields:
    """Describe a collective whose tensors must have the same size, in any shape."""
    return {"tensors": tuple(((t.numel(),), _meta(t)[1]) for t in _flatten([output, input]))}


def _exchange(outputs: Any, inputs: Any, *_: Any) -> _CallFields:
    """Describe what goes to each member and comes from each. A single tensor applies to all."""
    return {
        "sends": tuple(map(_meta, _flatten(inputs))),
        "receives": tuple(map(_meta, _flatten(outputs))),
    }


def _all_to_all(
    size: int, output: Any, input: Any, output_splits: Any, input_splits: Any, *_: Any
) -> _CallFields:
    """Describe what each of `size` members sends and receives in `all_to_all_single`."""

    def parts(tensor: Any, splits: Any) -> tuple[TensorMeta, ...]:
        each = tensor.numel() // max(len(tensor), 1)
        return tuple(
            ((rows * each,), _meta(tensor)[1]) for rows in splits or [len(tensor) // size] * size
        )

    return {"sends": parts(input, input_splits), "receives": parts(output, output_splits)}


_DESCRIBE: dict[str, tuple[str, Callable[..., _CallFields]]] = {
    "broadcast": ("broadcast", _in_place),
    "allreduce": ("all_reduce", _in_place),
    "allreduce_coalesced": ("all_reduce_coalesced", _in_place),
    "reduce": ("reduce", _in_place),
    "send": ("send", _in_place),
    "recv": ("recv", _in_place),
    "recv_anysource": ("recv_any", _in_place),
    "allgather": ("all_gather", _exchange),
    "gather": ("gather", _exchange),
    "scatter": ("scatter", _exchange),
    "reduce_scatter": ("reduce_scatter", _exchange),
    "alltoall": ("all_to_all", _exchange),
    "alltoall_base": ("all_to_all_single", _all_to_all),
    "all_to_all_single": ("all_to_all_single", _all_to_all),
    "_allgather_base": ("all_gather_into_tensor", _flat),
    "all_gather_single": ("all_gather_into_tensor", _flat),
    "_reduce_scatter_base": ("reduce_scatter_tensor", _flat),
    "reduce_scatter_single": ("reduce_scatter_tensor", _flat),
    "barrier": ("barrier", lambda *_: {}),
    "monitored_barrier": ("barrier", lambda *_: {}),
}


class CollectiveHooks:
    """Wraps the methods of `ProcessGroup` for good, and gives each call and wait to `report`."""

    def __init__(self, report: Callable[[Event], None]) -> None:
        self.report = report
        self.count = 0
        self.on_gpu = False
        """Some collective has been given a tensor on a GPU."""
        self._device = device.current()
        self._members: dict[str, tuple[int, ...]] = {}
        self._pending: dict[int, tuple[Any, int]] = {}
        for method, (operation, describe) in _DESCRIBE.items():
            if hasattr(dist.ProcessGroup, method):
                real = getattr(dist.ProcessGroup, method)
                setattr(dist.ProcessGroup, method, self._hook(real, operation, describe))
        wait = dist.Work.wait

        def hooked_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if id(work) in self._pending:
                self.report(Wait(self._pending.pop(id(work))[1]))
            return wait(work, *args, **kwargs)

        dist.Work.wait = hooked_wait

    def reset(self) -> int:
        """Start a new case, and return the number of collectives in the last."""
        self._pending.clear()
        count = self.count
        self.count = 0
        return count

    def _goes_over_nccl(self, group: Any, tensors: Any) -> bool:
        if device.pretending():
            return backend_of(group) != "gloo"
        return device.has_gpu_tensor(_flatten(tensors)) and dist.get_backend(group) != "gloo"

    def _hook(
        self, real: Callable[..., Any], operation: str, describe: Callable[..., _CallFields]
    ) -> Callable[..., Any]:
        @wraps(real)
        def hooked(group: Any, *args: Any, **kwargs: Any) -> Any:
            name = group.group_name
            if name not in self._members:
                self._members[name] = tuple(dist.get_process_group_ranks(group))
            members = self._members[name]
            arguments = (*args, *kwargs.values())
            if self._device == device.REHEARSAL:
                misplaced.check_collective(group, operation, arguments)
            if self._device != "cpu" and not self.on_gpu:
                self.on_gpu = device.has_gpu_tensor(_flatten(arguments))
            if describe is _all_to_all:
                fields = describe(len(members), *arguments)
            else:
                fields = describe(*arguments)
            options: Any = arguments[-1] if arguments else None
            if operation in ("send", "recv"):
                fields["root"] = members[arguments[1]]
                fields["tag"] = arguments[2] if len(arguments) > 2 else 0
                fields["by_order"] = self._goes_over_nccl(group, arguments[0])
            elif hasattr(options, "rootRank"):
                fields["root"] = members[options.rootRank]
            if hasattr(options, "reduceOp"):
                fields["reduction"] = options.reduceOp.op.name
            blocking = getattr(options, "asyncOp", True) is False
            self.count += 1
            number = self.count
            self.report(
                CollectiveCall(number, name, members, operation, blocking, _caller(), **fields)
            )
            work = real(group, *args, **kwargs)
            if work is not None and not blocking:
                self._pending[id(work)] = (work, number)
            return work

        return hooked


@cache
def _is_wrapper(filename: str) -> bool:
    return any(part in filename for part in _WRAPPERS)


def _caller() -> tuple[str, int]:
    """Return the file and line that issued the current collective."""
    frame = sys._getframe(2)
    while frame.f_back and _is_wrapper(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
