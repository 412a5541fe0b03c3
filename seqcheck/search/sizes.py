"""Cases of chosen sizes, which drawn cases are too small to reach."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from random import Random

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.spec import Process, TargetSpec

WIDTHS = (*(1 << k for k in range(4, 14)), *(3 << k for k in range(3, 12)), 100, 1000)
"""The powers of two up to 8,192, and the usual block sizes between them."""
BATCH_SIZES = (10, *(width for width in WIDTHS if width <= 256))
LONG_ROWS = (2_100, 66_000)
"""Past where 8-bit integers, bf16 and fp16 stop counting exactly; then past int16 and uint16."""
MANY_ROWS = 1_100
"""More than `Dataset.map` takes at a time."""
MOST_WHEN_DENSE = 3_000
"""The most tokens to give a target that builds a dense mask, which grows with their square."""
_SHORT = 3


def _row(model: Case, length: int, copies: int = 1) -> Example:
    rejected = 1 if model.kind == "preference" else 0
    return Example(prompt=1, completion=length - 1, rejected=rejected, copies=copies)


def _resized(
    spec: TargetSpec, model: Case, fixed: Mapping[str, Value], limit: int, *rows: Example
) -> Case:
    """The model's options on these rows, with that `max_length` if the search may choose one."""
    neutral = [o.name for o in spec.options if o.neutral and o.name not in fixed]
    case = replace(model.without(*neutral), examples=rows)
    if "max_length" not in fixed and any(option.name == "max_length" for option in spec.options):
        case = case.with_options({"max_length": limit})
    return spec.normalise(case)


def middles(
    spec: TargetSpec,
    models: Sequence[tuple[Case, bool]],
    fixed: Mapping[str, Value],
    count: int,
    seed: int,
) -> Iterator[Case]:
    """Widths and batch sizes at and beside the usual block sizes and the target's own constants.

    `models` lend their options, and say whether they gave a flat batch. The first has the defaults.
    Of the block sizes, `count` are tried. The constants always are.
    """
    longest = spec.inputs.longest_row
    given = [*spec.inputs.constants, *(n for n in fixed.values() if type(n) is int)]
    own = [n for n in given if n > 8]

    def around(widths: Sequence[int], batch_sizes: Sequence[int]) -> list[tuple[str, int]]:
        sizes = [("width", n + step) for n in widths for step in (-1, 0, 1) if n < longest]
        if longest and spec.process < Process.FRESH_RANKS:
            sizes += [("rows", n + step) for n in batch_sizes for step in (-1, 0, 1)]
        return sizes

    usual = around(WIDTHS, BATCH_SIZES)
    chosen = Random(seed).sample(usual, min(count, len(usual)))
    chosen += around(own, [n for n in own if n <= MANY_ROWS])
    default, *others = models
    turn = cycle(others or [default])
    for what, size in sorted(set(chosen)):
        if what == "rows":
            model = default[0]
            rows = (_row(model, _SHORT, size - 1), _row(model, _SHORT + 1))
            yield _resized(spec, model, fixed, 8, *rows)
            continue
        # First the batch is that wide by itself. Then, under other options, the limit makes it so.
        for (model, flat), limit in ((default, size + 16), (next(turn), size))[
            : 1 if spec.slow else 2
        ]:
            case = _resized(spec, model, fixed, limit)
            truncates = case.options.get("max_length") == size and not flat
            length = size + 5 if truncates else size - _SHORT if flat else size
            yield replace(case, examples=(_row(model, length), _row(model, _SHORT)))


def extremes(
    spec: TargetSpec, models: Sequence[Case], fixed: Mapping[str, Value]
) -> Iterator[list[Case]]:
    """Series of ever larger cases, with the options of the given ones. A crash ends a series."""
    longest = spec.inputs.longest_row
    for index, model in enumerate(models):
        limit = fixed.get("max_length", model.declared.get("max_length"))
        near = [limit + d for d in (-1, 0, 1, 3)] if isinstance(limit, int) and limit > 64 else []
        yield [
            _resized(spec, model, fixed, length + 16, _row(model, length), _row(model, _SHORT))
            for length in sorted({*LONG_ROWS, *near})
            if length <= longest
        ]
        if longest >= _SHORT * MANY_ROWS and index < 2 and spec.process < Process.FRESH_RANKS:
            # A collator that pads to its limit would give each of these rows the whole of it.
            yield [_resized(spec, model, fixed, 8, _row(model, _SHORT, MANY_ROWS))]
    if spec.inputs.empty_dataset:
        yield [replace(models[0], examples=())]
