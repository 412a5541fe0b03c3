"""What a job trained, in a small form that holds nothing of its batches, and no text."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from seqcheck.core.case import Case

RULE = "training-unchanged"
MOST_RECORDS = 10_000
"""The records that are listed. The others count only in the totals and in one digest."""
CUT = "cut"
CONTEXT = "context"
TRAINED = "trained"
MISLABELLED = "mislabelled"
END = "end"
MASKED_END = "masked-end"
LABELS = (TRAINED, MISLABELLED, END)
"""The roles of tokens that have a label."""
UNNAMED = "-"
_ROLE = "|".join((CUT, CONTEXT, MASKED_END, *LABELS))
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]\d+)?"
_STRETCH = rf"\d{{1,9}} (?:{_ROLE})(?: x(?:[-+?]|-?{_NUMBER}))?"
_RECORD = re.compile(
    rf"(\S+) \| (?:steps? ((?:\d+ )+)\| )?({_STRETCH}(?:, {_STRETCH})*) \| (\w+)\.(\w+)((?: \w+)*)"
)
_STEP = re.compile(
    rf"(\d+) records, (\d+) labels(?:, gradient x({_NUMBER}))?(?:, smoothing ({_NUMBER}))?"
)


class Stretch(NamedTuple):
    """Neighbouring tokens of one role."""

    tokens: int
    role: str
    weight: str = ""
    """As a multiple of its step's mean weight. Where that is not stable, only its sign or `?`."""

    def __str__(self) -> str:
        return f"{self.tokens} {self.role}" + (self.weight and f" x{self.weight}")


@dataclass(frozen=True)
class TrainedRecord:
    """A record, one side of a pair, or a document that nothing names. It is stored as one line."""

    name: str
    steps: tuple[int, ...]
    """The step of each time that it is trained on. It is 0 where steps are not known."""
    stretches: tuple[Stretch, ...]
    body: str
    """A digest of the tokens that are kept, up to its end token."""
    ending: str
    """A digest of the end token and of what follows that."""
    marks: tuple[str, ...] = ()
    """For an unnamed document, digests of a few parts, by which it is known after a change."""

    def __str__(self) -> str:
        steps = f"step{'s' * (len(self.steps) > 1)} {' '.join(map(str, self.steps))}"
        digests = " ".join([f"{self.body}.{self.ending}", *self.marks])
        return " | ".join([self.name, *[steps] * (self.steps != (0,)), self.spelt, digests])

    @classmethod
    def parse(cls, line: str) -> "TrainedRecord":
        if not (found := _RECORD.fullmatch(line)):
            raise ValueError(f"{line[:80]!r} does not describe a record")
        name, steps, spelt, body, ending, marks = found.groups()
        if name == UNNAMED and len(marks.split()) < 2:
            raise ValueError(f"{line[:80]!r} lacks some of its digests")
        parts = (f"{each} x".split() for each in spelt.split(", "))
        stretches = tuple(Stretch(int(part[0]), part[1], part[2][1:]) for part in parts)
        numbers = tuple(map(int, (steps or "0").split()))
        return cls(name, numbers, stretches, body, ending, tuple(marks.split()))

    @property
    def spelt(self) -> str:
        return ", ".join(map(str, self.stretches))

    @property
    def key(self) -> str:
        return f"{self.name} {self.body}.{self.ending}"

    def count(self, *roles: str) -> int:
        return sum(each.tokens for each in self.stretches if each.role in roles)

    @property
    def is_negative(self) -> bool:
        """Some of its labels are made less likely, as a rejected answer's are."""
        return any(each.weight.startswith("-") for each in self.stretches)

    @cached_property
    def kept(self) -> int:
        return self.count(CONTEXT, MASKED_END, *LABELS)


class TrainedStep(NamedTuple):
    records: int
    labels: int
    gradient: float | None
    """The sum of its labels' weights in the update, which is 1 for a mean. Where weights have both
    signs, the sum over its records of their mean sizes."""
    smoothing: float | None = None
    """The label smoothing of its loss, if that can be read."""

    def __str__(self) -> str:
        size = "" if self.gradient is None else f", gradient x{self.gradient:g}"
        smoothing = "" if self.smoothing is None else f", smoothing {self.smoothing:g}"
        return f"{self.records} records, {self.labels} labels{size}{smoothing}"

    @classmethod
    def parse(cls, line: str) -> "TrainedStep":
        if not (found := _STEP.fullmatch(line)):
            raise ValueError(f"{line[:80]!r} does not describe a step")
        numbers = (float(text) if text else None for text in found.groups()[2:])
        return cls(int(found[1]), int(found[2]), *numbers)


@dataclass(frozen=True, kw_only=True)
class Trained:
    """What one job of a command, one preflight, or one case of a built-in target trained."""

    target: str
    source: str = ""
    """For generated records, what they were drawn with. Other sources cannot be compared."""
    is_complete: bool = True
    """It ran through its data, so a record that is not listed is not trained on."""
    stopped_after: int | None = None
    """The steps that were asked for."""
    is_half: bool = False
    attention: str = ""
    """What a token sees, or an empty string if that is not known."""
    tokens: int = 0
    labels: int = 0
    """The tokens that are kept, and those of them that are trained on."""
    rest: str = ""
    """A digest of the records past the first `MOST_RECORDS`."""
    steps: tuple[str, ...] = ()
    records: tuple[str, ...] = ()
    case: Case | None = None
    defaults: dict[str, str] = field(default_factory=dict)
    """For a built-in target, the library's own default of each option that is searched."""
    words: dict[str, str] = field(default_factory=dict)
    """The tokens of the smallest records, by their keys, with tabs between."""
    private: bool = field(default=False, compare=False)
    """The `words` are the user's own text, and are not stored."""

    def __post_init__(self) -> None:
        _ = self.parsed_records, self.parsed_steps  # A damaged line is refused as it is loaded.

    @cached_property
    def parsed_records(self) -> list[TrainedRecord]:
        return list(map(TrainedRecord.parse, self.records))

    @cached_property
    def parsed_steps(self) -> list[TrainedStep]:
        return list(map(TrainedStep.parse, self.steps))

    def without_text(self) -> "Trained":
        return replace(self, words={}, private=False)


@dataclass(frozen=True)
class BeforeAndAfter:
    old: Trained
    new: Trained
