"""The cases of a command: datasets of other sizes and shapes, and other tokenizers."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, filterfalse

from seqcheck.command import records
from seqcheck.command.settings import CHATS, PROMPTS, Settings
from seqcheck.core.case import Case, Example, Segment
from seqcheck.core.options import Option, flag
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.rules.records_of_a_job import records_in
from seqcheck.trace.training import Training

LONG = "long_record"
_LONGEST_USUAL = 26
_LENGTHS = (200, 1100, 60)
"""An undeclared limit is looked for with a record of the first length. The second follows if that
is not cut, and the third if it is refused."""
_CHEAP_LIMIT = 128
_MANY = (1030, 520, 260, 130)
"""Each is past the usual sizes of a chunk, a buffer or a forgotten limit."""
_MOST_BATCHES = 100


@dataclass(frozen=True)
class _Shape:
    """Something that an example may have, with the way to take it out."""

    is_in: Callable[[Example], bool]
    without: Callable[[list[Segment]], list[Segment]]


_SHAPES = {
    LONG: _Shape(
        lambda example: sum(s.length for s in example.segments) > _LONGEST_USUAL,
        lambda segments: [replace(s, length=min(s.length, 4)) for s in segments],
    ),
    "empty_answer": _Shape(
        lambda example: not all(s.length for s in example.segments),
        lambda segments: [replace(s, length=s.length or 1) for s in segments],
    ),
    "system_prompt": _Shape(
        lambda example: example.segments[0].role == "system",
        lambda segments: segments[1:],
    ),
    "tool_turn": _Shape(
        lambda example: any(s.role == "tool" for s in example.segments),
        lambda segments: segments[:-2],
    ),
}


class CommandSpec(TargetSpec):
    """The shapes are options that follow the examples, so that they can be a finding's trigger."""

    def normalise(self, case: Case) -> Case:
        """Return the case with only the shapes that its options name, and only those options."""
        examples = tuple(self._valid(example, case) for example in case.examples)
        options = {
            name: value
            for name, value in case.options.items()
            if name not in _SHAPES or any(map(_SHAPES[name].is_in, examples))
        }
        return super().normalise(replace(case, examples=examples, options=options))

    def _valid(self, example: Example, case: Case) -> Example:
        """Only an answer that is no side of a pair may be empty."""
        segments = list(example.segments)
        if case.kind == "preference" and segments[-1].role != "rejected":
            segments.append(Segment("rejected", 1, True))
        segments = [
            s if s.role == "assistant" else replace(s, length=s.length or 1) for s in segments
        ]
        for name, shape in _SHAPES.items():
            if name not in case.options and shape.is_in(Example.of(*segments)):
                segments = shape.without(segments)
        return Example.of(*segments, copies=example.copies)


def spec_of(settings: Settings, first: Case) -> CommandSpec:
    """Return what a search may vary: what the records' format can hold, and the user left open."""
    samples = settings.format in PROMPTS or settings.teacher
    is_chat = settings.format in CHATS and not samples
    is_offered = {
        "pad_token": "pad_token" not in settings.given,
        "bos": "bos" not in settings.given,
        LONG: not samples,
        "empty_answer": first.kind == "sft" and settings.format != "text" and not samples,
        "system_prompt": is_chat,
        "tool_turn": is_chat and settings.turns > 1,
    }
    every = (Option("pad_token", (True, False)), *map(flag, ("bos", *_SHAPES)))
    options = tuple(option for option in every if is_offered[option.name])
    return CommandSpec(options=options, inputs=Inputs(kinds=(first.kind,)))


class FurtherCases:
    """Draws a search's further cases, by what the job of the first run shows."""

    def __init__(
        self, spec: CommandSpec, settings: Settings, first: Case, job: Training, seed: int
    ) -> None:
        self._spec = spec
        self._settings = settings
        self._first = first
        self._step = max(records_in(step, job) for step in job.steps)
        batches = sum(len(step.batches) for step in job.steps)
        cheap = (n for n in _MANY if n * batches <= _MOST_BATCHES * first.row_count)
        self._many = next(cheap, _MANY[-1])
        """The most records that a case has. It is what about `_MOST_BATCHES` micro-batches take."""
        if job.may_stop or not job.source or "records" in settings.given:
            self._many = 0
        self._has_one_rank = job.job[0].world == 1
        self._random = random.Random(seed)
        self._others = {option.name: option.choices[1] for option in spec.options}
        self.limit = settings.policy.limit
        """The length at which records are cut, as declared or as seen."""
        self._overhead = 1
        """The tokens that a template and EOS add to a record of one turn."""
        if job.excerpts:
            (side, *_), *_ = job.excerpts[0][0].source.given
            self._overhead = len(side.tokens) - first.examples[0].length

    def essential(self, was_run: Callable[[Case], bool]) -> Iterator[Case]:
        """Yield a few cases that between them have everything. A caller runs each in turn."""
        yield self._draw(self._step, *sorted(self._others.keys() - {LONG, "bos"}))
        if LONG in self._others:
            yield from self._long_cases(was_run)
        if "bos" in self._others:
            yield self._draw(self._step, "bos")
        yield self._draw(self._step + 1)
        if self._many > self._first.row_count:
            short = Example(prompt=1, completion=1, copies=self._many)
            yield self._spec.normalise(replace(self._first, examples=(short,)))

    def _long_cases(self, was_run: Callable[[Case], bool]) -> Iterator[Case]:
        """A long record's batch is padded to its length, so it has few others if it may."""
        size = 1 if self._has_one_rank else self._step
        if not self.limit:
            usual, longer, shorter = _LENGTHS
            yield (case := self._draw(size, lengths=[usual]))
            if size < self._step and not was_run(case):
                size = self._step
                yield (case := self._draw(size, lengths=[usual]))
            if not self.limit:
                yield (case := self._draw(size, lengths=[longer if was_run(case) else shorter]))
            if not self.limit and was_run(case):  # Nothing is cut, so a prompt may be long too.
                longest = max(example.length for example in case.examples)
                yield self._draw(size, lengths=[_LONGEST_USUAL + 1, longest * 3 // 5])
        elif self.limit > _CHEAP_LIMIT:
            size = self._step
        if self.limit:
            yield self._draw(size if self.limit > _CHEAP_LIMIT else self._step, LONG)

    def further(self, is_refused: Callable[[str | int], bool]) -> Iterator[Case]:
        """Yield each size and each option alone, and then mixtures without end."""
        step = self._step
        sizes = [step - 1, step, 2 * step + 1]
        names = [name for name in self._others if name not in (LONG, "bos")]
        yield from map(self._draw, sizes)
        yield from (self._draw(step, name) for name in names if not is_refused(name))
        is_long_cheap = 0 < (self.limit or 0) <= _CHEAP_LIMIT
        names = [name for name in self._others if name != LONG or is_long_cheap]
        for size in cycle([*filterfalse(is_refused, [step + 1, *sizes, step + 2]), step]):
            chosen = [name for name in names if self._random.random() < 0.4]
            yield self._draw(size, *filterfalse(is_refused, chosen))

    def _draw(self, size: int, *names: str, lengths: list[int] | None = None) -> Case:
        size = min(max(size, 1), self._settings.records)
        examples = records.examples_of(self._settings, size, self._random)
        if LONG in names:
            assert self.limit is not None
            at_limit = max(self.limit - self._overhead, 3)
            lengths = [at_limit, at_limit + 1]
            lengths += [at_limit - 1, at_limit + 9] if self.limit <= _CHEAP_LIMIT else []
        shaped = [self._long(number, length) for number, length in enumerate(lengths or ())]
        for name in sorted(_SHAPES.keys() & set(names) - {LONG}):
            shaped += [self._shaped(name), self._shaped(name)]
        # The shaped examples take random places, and leave a plain one to learn a template from.
        examples = [*shaped, *examples[: max(size - len(shaped), 1)]]
        self._random.shuffle(examples)
        options = {name: self._others[name] for name in (*names, *([LONG] if lengths else []))}
        return self._spec.normalise(replace(self._first, examples=tuple(examples), options=options))

    def _long(self, number: int, length: int) -> Example:
        """Every second one is half prompt. Some of each answer is left under any cut."""
        prompt = max(length // 2 - self._overhead, 1) if number % 2 else min(3, length - 1)
        rejected = length - prompt - 1 if self._first.kind == "preference" else 0
        return Example(prompt=prompt, completion=length - prompt, rejected=rejected)

    def _shaped(self, name: str) -> Example:
        roles: dict[str, list[str]] = {
            "system_prompt": ["system", "user", "assistant"],
            "tool_turn": ["user", "assistant", "tool", "assistant"],
        }
        if name not in roles:
            return Example(prompt=self._random.randint(2, 6))
        draw = self._random.randint
        return Example.of(*(Segment(r, draw(2, 5), r == "assistant") for r in roles[name]))  # type: ignore[arg-type]
