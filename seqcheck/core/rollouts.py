"""What was sampled, beside what was then trained on it: the evidence of the rules on rollouts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqcheck.core.step import Labelled, Step

ESTIMATE = "generation"
"""The divisor that takes a step's tokens to be an even share of its generation batch's."""


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One completion, as generation and the tools left it."""

    name: str
    prompt: tuple[int, ...]
    """What generation was given."""
    tokens: tuple[int, ...]
    """Up to its end token."""
    sampled: tuple[bool, ...]
    """False for a tool's output, and the template's tokens around it."""
    advantage: float = 1.0
    is_masked: bool = False
    """It was truncated, and the job leaves such completions out."""
    uses: int | None = None
    """How many times it should be trained on, if that is known."""
    values: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """Its per-token fields, such as old log-probabilities."""


@dataclass(frozen=True, kw_only=True)
class ScoredRow:
    """One row of a micro-batch. Each array is about the token in that cell, not the next one."""

    tokens: NDArray[Any]
    visible: NDArray[Any]
    """The attention mask."""
    weights: NDArray[Any]
    """Of the token's log-probability, or its divergence from the teacher, in the step's loss."""
    targets: NDArray[Any]
    """The token that the place before it was in fact scored on. Negative if unknown."""
    teacher_offsets: NDArray[Any] | None = None
    """How many places off the teacher's distribution was. NaN if none of its places fits."""
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    step: int = 0
    batch: int = 0
    """Its micro-batch, among those of all ranks in the step."""
    rank: int = 0
    sample: int | None = None
    """The sample that it holds, or is most like."""
    shares: dict[str, float] = field(default_factory=dict)
    """For each usual divisor, what each of its sampled tokens would weigh at an advantage of 1."""


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    samples: tuple[Sample, ...]
    rows: tuple[ScoredRow, ...]
    divisor: str | None
    """The one that the loss documents. None for a batch that no loss has weighed yet."""
    names: dict[int, str]
    """What a table calls each id."""
    wrong_prompts: tuple[str, ...] = ()
    """Each time that generation was not given a record's prompt, in words."""
    tool_turn: tuple[int, ...] | None = None
    """What the chat template writes after a call's EOS, up to the next sampled token, if that is
    known. The first ordinary id stands for the tool's output."""
    wrong_rewards: tuple[str, ...] = ()
    """Each time that a reward function was given parts of different rollouts, in words."""
    has_advantages: bool = True

    def name(self, token: int) -> str:
        return self.names.get(int(token), f"#{token}")

    def steps(self) -> Iterator[Step]:
        """Yield each optimizer step, with each row as one document."""
        for number in sorted({row.step for row in self.rows}):
            rows = [row for row in self.rows if row.step == number]
            yield Step(
                documents=tuple(map(self._labelled, rows)),
                weights=tuple(np.roll(row.weights, -1)[row.visible] for row in rows),
            )

    def _labelled(self, row: ScoredRow) -> Labelled:
        name = "a row" if row.sample is None else self.samples[row.sample].name
        labels = np.roll(row.targets, -1)[row.visible]
        return Labelled(name, row.rank, row.batch, row.tokens[row.visible], labels)
