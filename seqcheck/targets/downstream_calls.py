"""The calls that downstream packages make, and whether they bind to the loaded library."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from pkgutil import resolve_name

from seqcheck.core.downstream import Call

INTO_MEGATRON = tuple(
    Call(
        package="megatron-bridge",
        first=first,
        last=last,
        function="megatron.core.utils.get_batch_on_this_cp_rank",
        positional=("batch",),
        keywords=keywords,
    )
    # Each is in megatron/bridge/training/gpt_step.py of those releases' wheels.
    for first, last, keywords in (
        ("0.3.0", "0.4.2", ("cp_group",)),
        ("0.5.0", "0.6.2", ("is_hybrid_cp", "cp_group")),
        ("0.8.0", "0.8.0", ("dynamic_cp", "cp_group")),
    )
)


def bound(calls: Iterable[Call]) -> tuple[Call, ...]:
    return tuple(replace(call, problem=_problem(call)) for call in calls)


def _problem(call: Call) -> str | None:
    try:
        signature = inspect.signature(resolve_name(call.function))
    except (ImportError, AttributeError):
        return f"There is no {call.function}."
    try:
        signature.bind(*call.positional, **dict.fromkeys(call.keywords))
    except TypeError as error:
        return f"TypeError: {error}. It takes ({', '.join(signature.parameters)})."
    return None
