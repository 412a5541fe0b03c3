"""The rules on targets, for the guard: on what the observer reads from a call's gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from seqcheck.guarding.check_batch import BLANK
from seqcheck.guarding.findings import Findings
from seqcheck.guarding.gaps import ON_TARGETS, gaps_in
from seqcheck.guarding.hooks import Hooks
from seqcheck.observer.heads import Reader
from seqcheck.observer.observer import Observer
from seqcheck.observer.passes import Passes
from seqcheck.observer.patches import Reporter
from seqcheck.rules.rule import RULES
from seqcheck.rules.tally import results_of
from seqcheck.trace import observed_passes
from seqcheck.trace.events import Backward, Event, Window, read_pass
from seqcheck.trace.joining import with_rows_first
from seqcheck.trace.untraced import Context

NO_GRADIENT = (
    "no gradient has reached the last hidden state of a model with an nn.Embedding, as when only "
    "the head is trained"
)


class GradientReader:
    """Hooks the model's modules for one call at a time, and judges what its gradient trains."""

    def __init__(
        self,
        model: Any,
        findings: Findings,
        context: Context,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._model = model
        self._findings = findings
        self._context = context
        self._events: list[Event] = []
        hooks = Hooks(on_error, self._note_tracing)
        report = Reporter(self._events.append)
        self._passes = Passes(report, Reader(model, sparing=True))
        self._observer = Observer(
            report, self._passes, after_backward=hooks.eager(self._after_backward)
        )
        self._hook = hooks.around(self._observer.before_module, self._after_module, first=True)
        self._calls: dict[int, str] = {}
        """By the number of its first forward pass, each call that awaits a gradient."""
        self._read: set[int] = set()
        self._is_needed = False
        self._was_traced = False

    def follow(self, module: Any, call: str, *, compiled: bool, is_needed: bool) -> None:
        """`module` is about to run. `is_needed` says that its arguments tell nothing of targets."""
        self._is_needed = is_needed
        if self._read:  # The passes that are still waiting belong to an earlier step.
            self.stop()
        if compiled or self._was_traced or any(map(_is_compiled, self._model.modules())):
            self.stop()
            self._give_up("no hook sees inside a compiled model")
        else:
            self._calls[self._passes.count + 1] = call
            self._passes.running = [module]
            self._observer.attach(lambda: list(map(self._hook, self._model.modules())))

    def pause(self) -> None:
        if self._calls:
            self._observer.pause()

    def stop(self) -> None:
        self._calls = {}
        self._read = set()
        self._observer.detach()

    def _note_tracing(self) -> None:
        """Each new hook in compiled code would compile that code again, and torch limits that."""
        self._was_traced = True

    def _after_module(self, module: Any, args: tuple[Any, ...], *rest: Any) -> None:
        self._observer.after_module(module, args, *rest)
        # With no output the model raised. torch then goes through its hooks, and none may go.
        if module is self._model and rest[-1] is not None:
            self.pause()

    def _give_up(self, why: str) -> None:
        if self._is_needed:
            self._findings.note_gaps(dict.fromkeys(ON_TARGETS, why))

    def _after_backward(self) -> None:
        events, self._events[:] = list(self._events), []
        forwards = [(event, each) for event in events for each in event.get("forwards", ())]
        calls, first = self._calls, min(self._calls, default=0)
        forwards = [(event, each) for event, each in forwards if each["number"] >= first]
        self._read |= {each["number"] for _, each in forwards}
        if self._read and len(self._read) > self._passes.count - first:
            self.stop()
        for event in (event for event in events if event["event"] == "trouble"):
            self._give_up(f"the observer failed with {event['message']}")
        for event, each in forwards:
            call = calls[max(number for number in calls if number <= each["number"])]
            self._judge(each, event["world"], call)

    def _judge(self, forward: Event, world: int, call: str) -> None:
        seen = read_pass(forward, Backward(0, 0))
        if not seen.is_decoded or seen.tensor_parallel:
            if seen.may_have_overflowed:
                return
            self._give_up(seen.doubt or "several tokens fit the gradient equally well")
            return
        # Targets that are read this way come shifted, which on one rank is no sign of a shard.
        context = self._context if world > 1 else replace(self._context, sharded=False)
        with_rows_first([window := Window(passes=[seen])])
        batch = observed_passes.untraced(window.passes[0], context)
        gaps = {rule: why for rule, why in gaps_in(batch).items() if rule in ON_TARGETS}
        if self._is_needed:
            self._findings.note_gaps(gaps)
        rules = [RULES[rule] for rule in ON_TARGETS if rule not in gaps]
        for result in results_of([batch], rules, BLANK):
            self._findings.note(result, call)


def _is_compiled(module: Any) -> bool:
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )
