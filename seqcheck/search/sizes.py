"""Cases of chosen sizes, which drawn cases are too small to reach."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from random import Random

from seqcheck.core.case import Case, Example
from seqcheck.core.example_shapes import plain_example
from seqcheck.search.findings import Search

WIDTHS = (*(1 << k for k in range(3, 14)), *(3 << k for k in range(2, 12)), 100, 1000)
"""The powers of two up to 8,192, and the usual block sizes between them."""
BATCH_SIZES = (10, *(width for width in WIDTHS if 8 < width <= 256))
LONG_ROWS = (2_100, 66_000)
"""The first is past where int8, bf16 and fp16 count exactly, and the second is past uint16."""
MANY_ROWS = 1_100
"""More than `Dataset.map` takes at a time."""
MOST_WHEN_DENSE = 3_000
"""The most tokens to give a target that builds a dense mask, which grows with their square."""
_SHORT = 3
_MOST_ORIGINALS = 12


def _row(original: Case, length: int, copies: int = 1) -> Example:
    return plain_example(original.kind, completion=length - 1, copies=copies)


class OtherSizes:
    """Runs the options of drawn cases, its *originals*, on rows of chosen sizes.

    It runs nothing after the time `end`.
    """

    def __init__(self, search: Search, end: float) -> None:
        self.search = search
        self.spec = search.spec
        self.fixed = search.fixed
        self.end = end

    def examine(self, drawn: Sequence[Case], seed: int) -> None:
        """Examine very large cases, then cases at and beside the usual block sizes."""
        spec = self.spec
        done = self.search.trials.done
        default, *others = drawn
        ran = [case for case in others if case.key in done and not done[case.key].crash]
        self._extremes([default, *ran[: 1 if spec.slow else 3]])
        originals = [
            case
            for case in (default, *ran)
            if case.key in done and done[case.key].real and len(case.examples) > 1
        ]
        if originals:
            count = len(drawn) // (10 if spec.slow or spec.needs_ranks else 2)
            self._middles(originals, count, seed)

    def _try(self, case: Case) -> bool:
        """Examine the case, and return whether a larger one is worth trying."""
        is_too_large = case.size > MOST_WHEN_DENSE and self.search.trials.dense
        if is_too_large or time.monotonic() > self.end:
            return False
        self.search.progress(": other sizes")
        trial = self.search.examine(case)
        return trial is not None and not trial.crash

    def _resized(self, original: Case, limit: int, *rows: Example) -> Case:
        """Return `original` with these rows, and `limit` as its `max_length` unless fixed."""
        neutral = [o.name for o in self.spec.options if o.neutral and o.name not in self.fixed]
        case = replace(original.without(*neutral), examples=rows)
        if "max_length" not in self.fixed:  # `normalise` drops it if the target has none.
            case = case.with_options({"max_length": limit})
        return self.spec.normalise(case)

    def _of_length(self, original: Case, limit: int, length: int) -> Case:
        """Return `original` with one row of this length, and a short one."""
        return self._resized(
            original, limit, _row(original, max(length, 2)), _row(original, _SHORT)
        )

    def _gained(self, original: Case) -> int:
        """Return the tokens that the target adds to a row: special ones, or other packed rows."""
        in_time = time.monotonic() < self.end
        trial = self.search.examine(self._of_length(original, 32, 5)) if in_time else None
        return max(trial.longest - 5, -1) if trial else -1

    def _extremes(self, originals: Sequence[Case]) -> None:
        """Try ever longer rows until one crashes, then very many rows, then no rows."""
        inputs = self.spec.inputs
        for index, original in enumerate(originals):
            limit = self.fixed.get("max_length", original.declared.get("max_length"))
            lengths = set(LONG_ROWS)
            if isinstance(limit, int) and limit > 64:
                lengths |= {limit + step for step in (-1, 0, 1, 3)}
            for length in sorted(lengths):
                case = self._of_length(original, length + 16, length)
                if length > inputs.longest_row or not self._try(case):
                    break
            if inputs.longest_row >= _SHORT * MANY_ROWS and index < 2 and inputs.many_rows:
                # A collator that pads to its limit would give each of these rows the whole of it.
                self._try(self._resized(original, 8, _row(original, _SHORT, MANY_ROWS)))
        if inputs.empty_dataset:
            self._try(replace(originals[0], examples=()))

    def _middles(self, originals: Sequence[Case], count: int, seed: int) -> None:
        """Try widths and row counts at and beside `count` block sizes, and the target's constants.

        The first of the originals is the one nearest to the defaults.
        """
        inputs = self.spec.inputs
        longest = inputs.longest_row
        own = [n for n in (*inputs.constants, *self.fixed.values()) if type(n) is int and n > 8]

        def around(widths: Sequence[int], batch_sizes: Sequence[int]) -> list[tuple[str, int]]:
            sizes = [("width", n + step) for n in widths for step in (-1, 0, 1) if n < longest]
            if longest and inputs.many_rows:
                sizes += [("rows", n + step) for n in batch_sizes for step in (-1, 0, 1)]
            return sizes

        usual = around(WIDTHS, BATCH_SIZES)
        chosen = Random(seed).sample(usual, min(count, len(usual)))
        chosen += around(own, [n for n in own if n <= MANY_ROWS])
        default, *others = originals[:_MOST_ORIGINALS]
        turn = cycle(others or [default])
        for what, size in sorted(set(chosen)):
            if what == "rows":
                rows = (_row(default, _SHORT, size - 1), _row(default, _SHORT + 1))
                self._try(self._resized(default, 8, *rows))
                continue
            # First the batch is that wide by itself. Then other options cut it to that width.
            self._try(self._of_length(default, size + 16, size - self._gained(default)))
            if not self.spec.slow:
                original = next(turn)
                case = self._of_length(original, size, size + 5)
                truncates = (
                    case.options.get("max_length") == size and self._gained(original) < _SHORT
                )
                if not truncates:
                    case = self._of_length(original, size, size - self._gained(original))
                self._try(case)
