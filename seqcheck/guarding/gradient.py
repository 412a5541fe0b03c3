"""The rules on targets, for the guard: on what the observer reads from a call's gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from seqcheck.core.policy import Policy
from seqcheck.core.result import Result
from seqcheck.guarding.batch import results_of
from seqcheck.observer.heads import Reader
from seqcheck.observer.observer import Observer
from seqcheck.observer.passes import Passes
from seqcheck.observer.patches import Reporter
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import RULES
from seqcheck.trace import tracing
from seqcheck.trace.events import Backward, Event, Window, read_pass
from seqcheck.trace.joining import with_rows_first
from seqcheck.trace.untraced import Context

ON_TARGETS = (
    "shift-exactly-once", "padding-unsupervised", "no-cross-document-target", "one-terminator",
)  # fmt: skip
"""`has-supervision` is left out: in RL, a row with no advantage rightly has no gradient."""


def unread(why: str) -> Result:
    message = f"The guard cannot read what is trained, so targets go unchecked: {why}."
    return Result(target="the model", rule=ON_TARGETS[0], status="inconclusive", message=message)


class GradientReader:
    """`note` is given each result, and the call that it is about."""

    def __init__(
        self,
        model: Any,
        note: Callable[[Result, str], None],
        *,
        policy: Policy | None,
        sharded: bool | None,
        pad_token_id: int | None,
    ) -> None:
        self._model, self._note = model, note
        self._context = Context(
            policy=policy or Policy(), sharded=sharded, pad_token_id=pad_token_id, attention=None
        )
        self._events: list[Event] = []
        report = Reporter(self._events.append)
        self._passes = Passes(report, Reader(model, sparing=True))
        self._observer = Observer(report, self._passes, after_backward=self._after_backward)
        self._calls: dict[int, str] = {}
        """By the number of its first forward pass, each call that awaits a gradient."""
        self._read: set[int] = set()
        self._is_needed = False
        self.doubt = (
            "no gradient has reached the last hidden state of a model with an nn.Embedding, as "
            "when only the head is trained"
        )

    def follow(self, module: Any, call: str, *, compiled: bool, is_needed: bool) -> None:
        """`module` is about to run. `is_needed` says that its arguments tell nothing of targets."""
        self._is_needed = is_needed
        if self._read:  # The passes that are still waiting belong to an earlier step.
            self.stop()
        if compiled or any(map(_is_compiled, self._model.modules())):
            self._give_up("no hook sees inside a compiled model", call)
        else:
            self._calls[self._passes.count + 1] = call
            self._observer.attach(self._model, inside=module)

    def pause(self) -> None:
        if self._calls:
            self._observer.pause()

    def stop(self) -> None:
        self._calls, self._read = {}, set()
        self._observer.detach()

    def _give_up(self, why: str, call: str) -> None:
        self.doubt = why
        if self._is_needed:
            self._note(unread(why), call)

    def _after_backward(self) -> None:
        events, self._events[:] = list(self._events), []
        forwards = [(event, each) for event in events for each in event.get("forwards", ())]
        calls, first = self._calls, min(self._calls, default=0)
        forwards = [(event, each) for event, each in forwards if each["number"] >= first]
        self._read |= {each["number"] for _, each in forwards}
        if self._read and len(self._read) > self._passes.count - first:
            self.stop()
        for event in (event for event in events if event["event"] == "trouble"):
            self._give_up(f"the observer failed with {event['message']}", "the model")
        for event, each in forwards:
            call = calls[max(number for number in calls if number <= each["number"])]
            self._judge(each, event["world"], call)

    def _judge(self, forward: Event, world: int, call: str) -> None:
        seen = read_pass(forward, Backward(0, 0))
        if not seen.is_decoded or seen.tensor_parallel:
            return self._give_up(seen.doubt or "several tokens fit the gradient equally well", call)
        # Targets that are read this way come shifted, which on one rank is no sign of a shard.
        context = self._context if world > 1 else replace(self._context, sharded=False)
        with_rows_first([window := Window(passes=[seen])])
        knows_padding = seen.mask is not None or context.pad_token_id is not None
        rules = [RULES[r] for r in ON_TARGETS if knows_padding or r != "padding-unsupervised"]
        for result in results_of(judge([tracing.untraced(window.passes[0], context)], rules)):
            self._note(result, call)
        return None


def _is_compiled(module: Any) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
