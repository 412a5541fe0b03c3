"""Shrinks a failing case: first to the fewest options, then to the fewest and shortest rows.

Hypothesis's shrinker works on the choices that built a case, so it cannot start from a stored
witness or a long row, and it spends several times as many runs, each of which may train a model.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from seqcheck.core.case import Case, Example, Kind, Value
from seqcheck.core.spec import TargetSpec


def complexity(case: Case) -> tuple[int, ...]:
    sizes = sum(value for value in case.options.values() if type(value) is int)
    # The simplest example of a given length is one completion, which is its second segment.
    parts = sum(
        index != 1 and segment.role != "rejected" and segment.length > 0
        for row in case.examples
        for index, segment in enumerate(row.segments)
    )
    rows = sum(row.copies for row in case.examples)
    return len(case.options), rows, case.size, sizes, parts


def shrink(
    case: Case, fails: Callable[[Case], bool], spec: TargetSpec, fixed: Mapping[str, Value]
) -> Case:
    """Apply each simplification for as long as it keeps the case failing, until none does."""
    free = [option.name for option in spec.options if option.name not in fixed]
    passes: list[Callable[[Case], Iterator[Case]]] = [
        _all_rows_shortest,
        _fewer_rows,
        lambda case: _smaller_options(case, spec, free),
        _shorter_rows,
        lambda case: _tokens_for_options(case, free),
        lambda case: _everything_shorter(case, spec, free),
    ]
    before = None
    while case != before:
        before = case
        case = _fewer_options(case, [name for name in case.options if name in free], fails, spec)
        for simplify in passes:
            while simpler := next(
                (
                    c
                    for c in map(spec.normalise, simplify(case))
                    if complexity(c) < complexity(case) and fails(c)
                ),
                None,
            ):
                case = simpler
    return case


def smaller_inputs(case: Case) -> Iterator[Case]:
    """The cases with fewer or shorter rows that shrinking tries. None fails if it is a witness."""
    smaller = chain(_fewer_rows(case), _shorter_rows(case))
    return (other for other in smaller if complexity(other) < complexity(case))


def _fewer_options(
    case: Case, names: list[str], fails: Callable[[Case], bool], spec: TargetSpec
) -> Case:
    """Without all of these options if it then still fails, or else without each half in turn."""
    simpler = spec.normalise(case.without(*names))
    if simpler == case or fails(simpler):
        return simpler
    half = len(names) // 2
    for part in (names[half:], names[:half]) if half else ():
        case = _fewer_options(case, part, fails, spec)
    return case


def _all_rows_shortest(case: Case) -> Iterator[Case]:
    """A fault in the order of examples needs many rows, and each would be shrunk by itself."""
    rejected = 1 if case.kind == "preference" else 0
    for length in (1, 2) if len(case.examples) > 2 and not case.has_empty_rows else ():
        prompt = 0 if case.kind == "sft" else 1
        shortest = Example(prompt=prompt, completion=length, rejected=rejected)
        rows = tuple(replace(shortest, copies=row.copies) for row in case.examples)
        yield replace(case, examples=rows)


def _tokens_for_options(case: Case, free: list[str]) -> Iterator[Case]:
    """An option may matter only because it makes short rows longer, as a start token does."""
    rows = tuple(
        row.resized({i: s.length + 2 for i, s in enumerate(row.segments[:2])})
        for row in case.examples
    )
    if not case.has_empty_rows:
        yield from (
            replace(case, examples=rows).without(name) for name in case.options if name in free
        )


def _fewer_rows(case: Case) -> Iterator[Case]:
    rows = case.examples
    half = len(rows) // 2
    for kept in (
        rows[:1],
        rows[-1:],
        rows[:half],
        rows[half:],
        *(rows[:i] + rows[i + 1 :] for i in range(len(rows))),
    ):
        if kept:
            yield replace(case, examples=kept)


def _smaller_options(case: Case, spec: TargetSpec, free: list[str]) -> Iterator[Case]:
    for option in spec.options:
        value = case.options.get(option.name)
        if option.size and option.name in free and type(value) is int:
            for smaller in sorted(c for c in option.choices if type(c) is int and c < value)[:3]:
                yield case.with_options({option.name: smaller})


def _below(number: int) -> list[int]:
    """Smaller numbers to try, boldest first. Repeated, they bisect to the least that fails."""
    steps = [number - (number >> shift) for shift in range(1, number.bit_length())]
    powers = [(1 << bits) + extra for bits in (7, 8, 11, 15, 16) for extra in (0, 1, 2)]
    return [
        n
        for n in dict.fromkeys([0, 1, 2, *powers, *steps[:6], number - 1 if number < 128 else 0])
        if 0 <= n < number
    ]


def _simpler(row: Example, kind: Kind) -> Iterator[Example]:
    turns = [index for index, segment in enumerate(row.segments) if segment.role != "rejected"]
    if kind == "sft":
        yield Example(completion=row.length, copies=row.copies)
        if len(turns) > 2:
            for prompt in (row.segments[0].length, max(row.length - 1, 0)):
                yield Example(prompt=prompt, completion=row.length - prompt, copies=row.copies)
    yield from (replace(row, copies=copies) for copies in _below(row.copies) if copies)
    # Later turns first, since one that becomes empty goes altogether.
    for index in (*turns[:1:-1], *turns[:2], *range(len(turns), len(row.segments))):
        yield from (row.resized({index: n}) for n in _below(row.segments[index].length))


def _shorter_rows(case: Case) -> Iterator[Case]:
    for index, row in enumerate(case.examples):
        for example in _simpler(row, case.kind):
            if example.empty_parts(case.kind) <= row.empty_parts(case.kind):
                examples = (*case.examples[:index], example, *case.examples[index + 1 :])
                yield replace(case, examples=examples)


def _everything_shorter(case: Case, spec: TargetSpec, free: list[str]) -> Iterator[Case]:
    """Some faults need rows to stay level with the limit, or with each other."""
    if case.size > 1000:
        return
    limit = case.options.get("max_length") if "max_length" in free else None
    limits = [
        c for o in spec.options if o.name == "max_length" for c in o.choices if type(c) is int
    ]
    for index in (1, 0):
        rows = tuple(
            row.resized(
                {i: s.length - 1 for i, s in enumerate(row.segments) if i == index and s.length > 1}
            )
            for row in case.examples
        )
        if isinstance(limit, int) and limit > min(limits):
            yield replace(case, examples=rows).with_options({"max_length": limit - 1})
        yield replace(case, examples=rows)
