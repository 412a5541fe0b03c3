"""The calls that downstream packages make, and whether they bind to the loaded library."""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from pkgutil import resolve_name

from seqcheck.core.downstream import DownstreamCall

INTO_MEGATRON = tuple(
    DownstreamCall(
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


def bound(calls: Iterable[DownstreamCall]) -> tuple[DownstreamCall, ...]:
    """Return the calls, each with the `problem` that it has with the loaded library, if any."""
    return tuple(replace(call, problem=_problem(call)) for call in calls)


def bind(
    function: str, positional: tuple[str, ...], keywords: tuple[str, ...]
) -> inspect.BoundArguments:
    """Bind the arguments to the function without running it. Raise as a real call would."""
    return inspect.signature(resolve_name(function)).bind(*positional, **dict.fromkeys(keywords))


def _problem(call: DownstreamCall) -> str | None:
    try:
        bind(call.function, call.positional, call.keywords)
    except (ImportError, AttributeError):
        return f"There is no {call.function}."
    except TypeError as error:
        takes = inspect.signature(resolve_name(call.function)).parameters
        return f"TypeError: {error}. It takes ({', '.join(takes)})."
    return None
