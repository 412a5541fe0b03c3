"""Tells the controller of every collective that a rank issues, before the backend sees it.

The methods of `ProcessGroup` are wrapped, so every group is covered whatever backend it names.
Nothing waits for an answer: the code under test runs, blocking or not, exactly as it would.
Collectives that C++ issues by itself (DDP's reducer, DTensor) pass unseen.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch.distributed as dist

from seqcheck.ranks.messages import Call, Form, Wait

_INSIDE = (
    "torch/distributed/",
    "torch/utils/",
    "ranks/gate.py",
    "deepspeed/comm/",
    "torch/_dynamo/",
)
_Described = dict[str, Any]


def _form(tensor: Any) -> Form:
    # Axes of one element move no byte, so [1, n] and [n] are the same message.
    shape = tuple(tensor.shape)
    return (shape if 1 not in shape else tuple(n for n in shape if n != 1)), str(tensor.dtype)[6:]


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    return [tensor for item in value for tensor in _listed(item)]


def _in_place(tensors: Any, *_: Any) -> _Described:
    tensors = _listed(tensors)
    described: _Described = {"forms": tuple(map(_form, tensors))}
    for tensor in tensors:
        if not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
            described |= {
                "strides": tensor.stride(),
                "gaps": not tensor.permute(order).is_contiguous(),
            }
    return described


def _flat(output: Any, input: Any, *_: Any) -> _Described:
    return {"forms": tuple(((t.numel(),), _form(t)[1]) for t in _listed([output, input]))}


def _exchange(outputs: Any, inputs: Any, *_: Any) -> _Described:
    """What goes to each member and comes from each. One tensor stands for all members alike."""
    return {
        "sends": tuple(map(_form, _listed(inputs))),
        "receives": tuple(map(_form, _listed(outputs))),
    }


def _all_to_all(
    size: int, output: Any, input: Any, output_splits: Any, input_splits: Any, *_: Any
) -> _Described:
    def parts(tensor: Any, splits: Any) -> tuple[Form, ...]:
        each = tensor.numel() // max(len(tensor), 1)
        return tuple(
            ((rows * each,), _form(tensor)[1]) for rows in splits or [len(tensor) // size] * size
        )

    return {"sends": parts(input, input_splits), "receives": parts(output, output_splits)}


_DESCRIBE: dict[str, tuple[str, Callable[..., _Described]]] = {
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
    def __init__(self, tell: Callable[[Call | Wait], None]) -> None:
        self.tell, self.count = tell, 0
        self._members: dict[str, tuple[int, ...]] = {}
        self._pending: dict[int, tuple[Any, int]] = {}
        for method, (operation, describe) in _DESCRIBE.items():
            if hasattr(dist.ProcessGroup, method):
                setattr(
                    dist.ProcessGroup,
                    method,
                    self._gated(getattr(dist.ProcessGroup, method), operation, describe),
                )
        wait = dist.Work.wait

        def gated_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if id(work) in self._pending:
                self.tell(Wait(self._pending.pop(id(work))[1]))
            return wait(work, *args, **kwargs)

        dist.Work.wait = gated_wait

    def reset(self) -> int:
        """Start a new case, and return the number of collectives in the last."""
        self._pending.clear()
        count, self.count = self.count, 0
        return count

    def _gated(
        self, real: Callable[..., Any], operation: str, describe: Callable[..., _Described]
    ) -> Callable[..., Any]:
        @wraps(real)
        def gated(group: Any, *args: Any, **kwargs: Any) -> Any:
            name = group.group_name
            if name not in self._members:
                self._members[name] = tuple(dist.get_process_group_ranks(group))
            members = self._members[name]
            given = (*args, *kwargs.values())
            described = (
                describe(len(members), *given) if describe is _all_to_all else describe(*given)
            )
            settings: Any = given[-1] if given else None
            if operation in ("send", "recv"):
                described |= {"root": members[given[1]], "tag": given[2] if len(given) > 2 else 0}
            elif hasattr(settings, "rootRank"):
                described["root"] = members[settings.rootRank]
            if hasattr(settings, "reduceOp"):
                described["reduction"] = settings.reduceOp.op.name
            blocking = getattr(settings, "asyncOp", True) is False
            self.count += 1
            number = self.count
            self.tell(Call(number, name, members, operation, blocking, _caller(), **described))
            work = real(group, *args, **kwargs)
            if work is not None and not blocking:
                self._pending[id(work)] = (work, number)
            return work

        return gated


@cache
def _is_plumbing(filename: str) -> bool:
    return any(part in filename for part in _INSIDE)


def _caller() -> tuple[str, int]:
    frame = sys._getframe(2)
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
