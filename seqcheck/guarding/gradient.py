"""Applies the rules on labels to what the observer reads from the gradient of a guarded call."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from seqcheck.guarding.check_batch import BLANK
from seqcheck.guarding.findings import ON_TARGETS, Findings, gaps_in
from seqcheck.guarding.hooks import Hooks
from seqcheck.observer.heads import Heads
from seqcheck.observer.observer import Observer
from seqcheck.observer.passes import Passes
from seqcheck.observer.patches import Reporter
from seqcheck.observer.ranks import place
from seqcheck.rules.rule import RULES
from seqcheck.rules.tally import results_of
from seqcheck.trace import observed_passes
from seqcheck.trace.events import Backward, Event
from seqcheck.trace.sequence_shards import with_rows_first
from seqcheck.trace.stages import Stages
from seqcheck.trace.untraced import Context

NO_GRADIENT = "no gradient has reached a model that looks its tokens up in a table"


class GradientReader:
    """Hooks the model's modules for one call at a time, and judges what its gradient trains."""

    def __init__(self, model: Any, findings: Findings, context: Context) -> None:
        self._model = model
        self._findings = findings
        self._context = context
        self._events: list[Event] = []
        self._hooks = hooks = Hooks(findings.note_error)
        report = Reporter(self._events.append)
        self._passes = Passes(report, Heads(report, lambda _: model, sparing=True))
        self._observer = Observer(
            report, self._passes, after_backward=hooks.eager(self._after_backward)
        )
        self._hook = hooks.around(self._observer.before_module, self._after_module, first=True)
        self._calls: dict[int, str] = {}
        """By the number of its first forward pass, each call that awaits a gradient."""
        self._read: set[int] = set()
        self._is_needed = False

    def follow(self, module: Any, call: str, *, compiled: bool, is_needed: bool) -> None:
        """Hook the call of `module` that is about to run. `is_needed` if the call has no labels."""
        self._is_needed = is_needed
        if self._read:  # The passes that are still waiting belong to an earlier step.
            self.stop()
        # Each new hook in compiled code would compile that code again, and torch limits that.
        if compiled or self._hooks.was_traced or any(map(_is_compiled, self._model.modules())):
            self.stop()
            self._give_up("no hook sees inside a compiled model")
        else:
            self._calls[self._passes.count + 1] = call
            self._passes.thread.running = [module]
            self._observer.attach(lambda: list(map(self._hook, self._model.modules())))

    def pause(self) -> None:
        if self._calls:
            self._observer.pause()

    def stop(self) -> None:
        self._calls = {}
        self._read = set()
        self._observer.detach()

    def _after_module(self, module: Any, *rest: Any) -> None:
        self._observer.after_module(module, *rest)
        # With no output, the model raised. torch is then iterating over its hooks, so they stay.
        if module is self._model and rest[-1] is not None:
            self.pause()

    def _give_up(self, why: str, rules: Iterable[str] = ON_TARGETS) -> None:
        if self._is_needed:
            self._findings.note_gaps(rules, why)

    def _after_backward(self) -> None:
        events = self._events.copy()
        self._events.clear()
        calls = self._calls
        first = min(calls, default=0)
        forwards = [each for event in events for each in event.get("forwards", ())]
        forwards = [each for each in forwards if each["number"] >= first]
        self._read |= {each["number"] for each in forwards}
        if self._read and len(self._read) > self._passes.count - first:
            self.stop()
        for event in events:
            if event["event"] == "trouble":
                self._give_up(f"the observer failed with {event['message']}")
        for each in forwards:
            call = calls[max(number for number in calls if number <= each["number"])]
            if each["tokens"] is not None and each["readings"]:
                self._judge(each, call)

    def _judge(self, forward: Event, call: str) -> None:
        world = place()["world"]
        passes = Stages({0: {}}, world).passes_in([(Backward(0, 0), {"forwards": [forward]})])
        ((seen,),) = with_rows_first([passes])
        if not seen.is_decoded:
            if not seen.may_have_overflowed:
                self._give_up(seen.doubt or "several tokens fit the gradient equally well")
            return
        # Labels that are read this way come shifted, which on one rank is no sign of a shard.
        context = self._context if world > 1 else replace(self._context, sharded=False)
        batch = observed_passes.untraced(seen, context)
        rules = {rule: RULES[rule] for rule in ON_TARGETS}
        for blocked, why in gaps_in(batch):
            self._give_up(why, [rule for rule in blocked if rules.pop(rule, None)])
        for result in results_of([batch], rules.values(), BLANK):
            self._findings.note(result, call)


def _is_compiled(module: Any) -> bool:
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )
