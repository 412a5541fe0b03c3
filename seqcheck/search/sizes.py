"""Cases of chosen sizes, which drawn cases are too small to reach."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from random import Random

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.example_shapes import plain_example
from seqcheck.core.spec import TargetSpec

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
_MOST_MODELS = 12


def _row(model: Case, length: int, copies: int = 1) -> Example:
    return plain_example(model.kind, completion=length - 1, copies=copies)


def _resized(
    spec: TargetSpec, model: Case, fixed: Mapping[str, Value], limit: int, *rows: Example
) -> Case:
    """Return `model` with these rows, and `limit` as its `max_length` if that is not fixed."""
    neutral = [o.name for o in spec.options if o.neutral and o.name not in fixed]
    case = replace(model.without(*neutral), examples=rows)
    if "max_length" not in fixed and "max_length" in spec.by_name:
        case = case.with_options({"max_length": limit})
    return spec.normalise(case)


def middles(
    spec: TargetSpec,
    models: Sequence[Case],
    longest_row_of: Callable[[Case], int],
    fixed: Mapping[str, Value],
    count: int,
    seed: int,
) -> Iterator[Case]:
    """Yield cases whose width or row count is at or beside a block size or a target's constant.

    The cases take their options from `models`, of which the first has the defaults. `count` block
    sizes are tried, and every constant. `longest_row_of` runs a case and returns the number of
    tokens in its longest output row.
    """
    longest = spec.inputs.longest_row
    given = [*spec.inputs.constants, *(n for n in fixed.values() if type(n) is int)]
    own = [n for n in given if n > 8]

    def around(widths: Sequence[int], batch_sizes: Sequence[int]) -> list[tuple[str, int]]:
        sizes = [("width", n + step) for n in widths for step in (-1, 0, 1) if n < longest]
        if longest and spec.inputs.many_rows:
            sizes += [("rows", n + step) for n in batch_sizes for step in (-1, 0, 1)]
        return sizes

    usual = around(WIDTHS, BATCH_SIZES)
    chosen = Random(seed).sample(usual, min(count, len(usual)))
    chosen += around(own, [n for n in own if n <= MANY_ROWS])
    default, *others = models[:_MOST_MODELS]
    turn = cycle(others or [default])

    def of_length(model: Case, limit: int, length: int) -> Case:
        return _resized(spec, model, fixed, limit, _row(model, max(length, 2)), _row(model, _SHORT))

    def gained(model: Case) -> int:
        """Return the tokens that the target adds to a row: special ones, or other packed rows."""
        return max(longest_row_of(of_length(model, 32, 5)) - 5, -1)

    for what, size in sorted(set(chosen)):
        if what == "rows":
            rows = (_row(default, _SHORT, size - 1), _row(default, _SHORT + 1))
            yield _resized(spec, default, fixed, 8, *rows)
            continue
        # First the batch is that wide by itself. Then, under other options, the limit makes it so.
        yield of_length(default, size + 16, size - gained(default))
        if not spec.slow:
            model = next(turn)
            case = of_length(model, size, size + 5)
            truncates = case.options.get("max_length") == size and gained(model) < _SHORT
            yield case if truncates else of_length(model, size, size - gained(model))


def extremes(
    spec: TargetSpec, models: Sequence[Case], fixed: Mapping[str, Value]
) -> Iterator[list[Case]]:
    """Yield series of ever larger cases, with the options of `models`. A crash ends a series."""
    longest = spec.inputs.longest_row
    for index, model in enumerate(models):
        limit = fixed.get("max_length", model.declared.get("max_length"))
        near = [limit + d for d in (-1, 0, 1, 3)] if isinstance(limit, int) and limit > 64 else []
        yield [
            _resized(spec, model, fixed, length + 16, _row(model, length), _row(model, _SHORT))
            for length in sorted({*LONG_ROWS, *near})
            if length <= longest
        ]
        if longest >= _SHORT * MANY_ROWS and index < 2 and spec.inputs.many_rows:
            # A collator that pads to its limit would give each of these rows the whole of it.
            yield [_resized(spec, model, fixed, 8, _row(model, _SHORT, MANY_ROWS))]
    if spec.inputs.empty_dataset:
        yield [replace(models[0], examples=())]
