"""Observes a whole training job: every module, its steps, and any experiment on it."""

from __future__ import annotations

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.utils.weak import WeakIdKeyDictionary

from .experiments import Experiment
from .forward import Forward, is_lookup, matrix_of
from .functions import Functions
from .heads import Heads
from .observer import Observer
from .parameters import count_of
from .passes import Passes
from .patches import Emit, Reporter, safely
from .probing import Replay
from .ranks import local, packed
from .steps import Steps

SMALL_MODEL = 20_000_000
"""A model with no more parameters on one rank is cheap to run again."""
_PROBED_EVERY = 16


@dataclass
class ObserverOptions:
    choose_experiment: Callable[[bool], Experiment] = lambda _: Experiment()
    """It is called before the first forward pass, with whether the model is small."""
    end_ids: list[int] | None = None
    """The tokens that may end a document. With them, a job with no experiment is replayed."""
    text_of: Callable[[Forward], Any] | None = None
    before_step: Callable[[int], None] = lambda _: None
    """It is called before each call of the model, with the number of the step to come."""


class JobObserver(Observer):
    def __init__(self, emit: Emit, options: ObserverOptions) -> None:
        report = Reporter(emit)
        self._options = options
        self._parents = WeakIdKeyDictionary()
        super().__init__(report, Passes(report, Heads(report, self._model_of), options.text_of))
        self._steps = Steps(report)
        self._functions = Functions(self._note_function)
        self._is_small: bool | None = None
        self._has_trained = False
        self._replay: Replay | None = None
        self._lookups: Counter[str] = Counter()
        self._lookup = threading.local()

    def start(self) -> None:
        self.attach(
            lambda: [
                modules.register_module_forward_pre_hook(self.before_module),
                modules.register_module_forward_hook(
                    self.after_module, with_kwargs=True, always_call=True
                ),
                modules.register_module_module_registration_hook(self._note_parent),
                modules.register_module_parameter_registration_hook(
                    self._steps.parameters.note_new
                ),
            ]
        )
        self._steps.attach()
        self._handles.append(self._steps)

    def detach(self) -> None:
        super().detach()
        self._functions.switch(False)
        # torch leaves these keys behind, and torch.compile takes them for hooks that still exist.
        marks = modules._global_forward_hooks_with_kwargs
        for key in marks.keys() - modules._global_forward_hooks.keys():
            del marks[key]

    @safely
    def finish(self) -> None:
        if self._passes.count:
            self._steps.note_end()

    def _note_parent(self, parent: Any, _name: str, child: Any) -> None:
        if child is not None:
            self._parents[child] = weakref.ref(parent)

    def _model_of(self, module: Any) -> Any:
        """Return the largest module that is known to hold this one."""
        path = [module]
        while (parent := self._parents.get(path[-1], lambda: None)()) is not None:
            if path[-1] not in parent._modules.values() or parent in path:
                break
            path.append(parent)
        return path[-1]

    @safely
    def before_module(self, module: Any, args: tuple[Any, ...], *_: Any) -> Any:
        if self._replay:
            return self._replay.before(module, args)
        if self._backward_depth:
            return None
        if not self._passes.thread.running:
            self._before_model(module)
        self._passes.enter(module, args)
        if not is_lookup(module, args):
            return None
        # A model that trains in eval mode is evaluated only where it has no gradient.
        if module.training:
            self._has_trained |= torch.is_grad_enabled()
        if not torch.is_grad_enabled() or (self._has_trained and not module.training):
            self._note_evaluation(module, local(args[0]))
        if not torch.is_grad_enabled():
            return None
        experiment = self._steps.experiment
        if not experiment.is_recording:
            return None
        # A lookup is named by its ids, since threads may make theirs in any order.
        name = f"{self._steps.taken}:{zlib.crc32(packed(local(args[0])).encode())}"
        self._lookups[name] += 1
        self._lookup.name = f"{name}:{self._lookups[name]}"
        self._lookup.args = args
        ids = experiment.ids_for(self._lookup.name, args[0])
        return None if ids is None else (ids, *args[1:])

    def _note_evaluation(self, table: Any, ids: Any) -> None:
        """Emit the ids that a table is given outside training, unless they are the user's own."""
        if self._options.end_ids and not self._options.text_of and ids.shape[-1] > 1:
            event = {"event": "evaluated", "before": self._steps.taken + 1, "table": id(table)}
            self.emit({**event, "ids": ids.unique().tolist()})

    def _before_model(self, module: Any) -> None:
        """Prepare for a call of a module from outside all others."""
        steps = self._steps
        steps.note_step_by_hand()
        self._options.before_step(steps.taken + 1)
        steps.note_engine(module)
        trains = torch.is_grad_enabled()
        if trains and next(module.parameters(), None) is not None:
            model = self._model_of(module)
            if self._is_small is None:
                self._is_small = count_of(model) <= SMALL_MODEL
                steps.experiment = self._options.choose_experiment(self._is_small)
            steps.parameters.follow(model, is_small=self._is_small)
            steps.experiment.before_model(steps.taken + 1, model)
            self._passes.heads.in_detail = steps.experiment.is_recording
        is_unknown = not self._passes.heads.is_a_module
        self._functions.switch(trains and (is_unknown or self._passes.count < 2))

    @safely
    def after_module(self, module: Any, args: tuple[Any, ...], *rest: Any) -> None:
        if self._replay:
            self._replay.after(rest[-1])
            return
        lookup = vars(self._lookup)
        if is_lookup(module, args):
            args = lookup.pop("args", args)
        before = self._passes.current
        ended = self._note_call(module, args, *rest)
        if torch.is_grad_enabled() and not self._backward_depth:
            self._steps.parameters.note_use(module, args)
        if (forward := self._passes.current) and forward is not before:
            forward.facts["lookup"] = lookup.get("name", "")
        if ended:
            self._probe(ended, Replay(ended, args, rest[0]))

    def _probe(self, forward: Forward, replay: Replay) -> None:
        """Probe attention by running the trunk again, if the job will not be run again."""
        end_ids = self._options.end_ids
        is_due = forward.facts["number"] % _PROBED_EVERY == 1
        if end_ids is None or type(self._steps.experiment) is not Experiment:
            return
        if is_due and replay.is_possible:
            self._replay = replay
            try:
                forward.facts["probes"] = replay.run(end_ids)
            finally:
                self._replay = None

    def _note_function(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        forward = self._passes.current
        if forward and not self._backward_depth and not self._replay:
            if result.element_size() == 1 and result.is_floating_point():
                forward.facts["has_fp8"] = True
            if "attention" in name or name in ("softmax", "bmm", "baddbmm"):
                forward.facts["has_attention"] = True
            running = self._passes.thread.running
            if not running or matrix_of(running[-1], {}) is None:
                self._note_free_function(forward, name, args, result)

    @safely
    def _note_free_function(self, forward: Forward, *call: Any) -> None:
        self._passes.heads.note_function(forward, *call)

    @safely
    def _before_backward(self, roots: tuple[Any, ...], slopes: tuple[Any, ...]) -> dict[str, Any]:
        super()._before_backward(roots, slopes)
        if not self._passes.count:
            return {"given": {}}
        facts: dict[str, Any] = {"step": self._steps.before_backward()}
        losses = [(root, slope) for root, slope in zip(roots, slopes) if _is_loss(root, slope)]
        if losses and self._steps.experiment.is_recording:
            facts["loss"] = sum(float(local(a)) * float(local(b)) for a, b in losses)
        return facts

    def _run_backward(self, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        factor = self._steps.experiment.loss_factor()
        if factor == 1:
            return original(*args, **kwargs)
        given = dict(zip(("tensors", "grad_tensors"), args), **kwargs)
        pairs = zip(given["tensors"], given["grad_tensors"])
        slopes = tuple(slope * factor if _is_loss(root, slope) else slope for root, slope in pairs)
        if len(args) > 1:
            return original(args[0], slopes, *args[2:], **kwargs)
        return original(*args, **{**kwargs, "grad_tensors": slopes})

    @safely
    def _after_backward(self, facts: dict[str, Any]) -> None:
        parameters = self._steps.parameters
        given = parameters.take_gradients()
        if news := parameters.take_news():
            self.emit({"event": "parameters", "since": facts.get("step", 1), "parameters": news})
        self._emit_backward({**facts, "given": given})
        self._steps.after_backward()


def _is_loss(root: Any, slope: Any) -> bool:
    """True if a backward pass starts from a loss, and not from a later stage's gradient."""
    return bool(torch.is_tensor(root) and torch.is_tensor(slope) and slope.numel() == 1)


@contextmanager
def observing(emit: Emit) -> Iterator[None]:
    """Emit the passes and steps that this process takes inside the `with` block."""
    observer = JobObserver(emit, ObserverOptions())
    observer.start()
    try:
        yield
    finally:
        observer.detach()
