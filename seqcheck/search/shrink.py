"""Shrinks a failing case: first to the fewest options, then to the fewest and shortest rows.

Hypothesis's shrinker works on the choices that built a case, so it cannot start from a stored
witness or a long row, and it spends several times as many runs, each of which may train a model.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from seqcheck.core.case import Case, Example, Kind, Values
from seqcheck.core.example_shapes import plain_example
from seqcheck.core.layout import Layout
from seqcheck.core.options import Option
from seqcheck.core.spec import TargetSpec

_FEW_OPTIONS = 5
"""Of so few options most are needed, so it is quicker to try them singly than in halves."""


def complexity(case: Case) -> tuple[int, ...]:
    """Return a key that orders cases from the simplest. Shrinking only ever lowers it.

    Fewer options come first, because the options of a witness become its trigger. Then come fewer
    rows, fewer tokens, smaller sizes among the options, and fewer segments in the rows.
    """
    sizes = sum(value for value in case.options.values() if type(value) is int)
    # The simplest example of a given length is one completion, which is its second segment.
    parts = sum(
        index != 1 and segment.role != "rejected" and segment.length > 0
        for row in case.examples
        for index, segment in enumerate(row.segments)
    )
    return len(case.options), case.row_count, case.size, sizes, parts


def shrink(case: Case, fails: Callable[[Case], object], spec: TargetSpec, fixed: Values) -> Case:
    """Apply each simplification for as long as it keeps the case failing, until none does."""
    free = {name: option for name, option in spec.by_name.items() if name not in fixed}
    passes: list[Callable[[Case], Iterator[Case]]] = [
        _all_rows_shortest,
        _fewer_rows,
        partial(_smaller_options, free),
        _shorter_rows,
        partial(_tokens_for_options, free),
        partial(_everything_shorter, free),
    ]

    def fewer_options(case: Case, names: list[str]) -> Case:
        """Return the case without these options if it still fails, or else try each part."""
        simpler = spec.normalise(case.without(*names))
        if simpler == case or fails(simpler):
            return simpler
        if len(names) > _FEW_OPTIONS:
            half = len(names) // 2
            return fewer_options(fewer_options(case, names[half:]), names[:half])
        if len(names) > 1:
            for name in reversed(names):
                case = fewer_options(case, [name])
        return case

    def is_better(other: Case) -> object:
        return complexity(other) < complexity(case) and fails(other)

    before = None
    while case != before:
        before = case
        case = fewer_options(case, [name for name in case.options if name in free])
        for simplify in passes:
            while simpler := next(filter(is_better, map(spec.normalise, simplify(case))), None):
                case = simpler
    return case


def same_axes(layout: Layout) -> Layout:
    """Return a smaller layout with the same parallel axes.

    Each size divides the old one, and a pipeline keeps a middle stage.
    """
    sizes = {
        axis: next((n for n in range(2, size) if size % n == 0), size)
        for axis, size in vars(layout).items()
    }
    return Layout(**sizes | {"pp": min(layout.pp, 3)})


def smaller_inputs(case: Case) -> Iterator[Case]:
    """Yield the cases with fewer or shorter rows that shrinking tries.

    If `case` is a witness, none of them shows its finding.
    """
    smaller = chain(_fewer_rows(case), _shorter_rows(case))
    return (other for other in smaller if complexity(other) < complexity(case))


def _all_rows_shortest(case: Case) -> Iterator[Case]:
    """Yield the case with all its rows made short at once.

    A fault in the order of examples needs many rows, and shrinking them one by one is slow.
    """
    if len(case.examples) <= 2 or case.has_empty_rows:
        return
    for length in (1, 2):
        shortest = plain_example(case.kind, completion=length, prompt=int(case.kind != "sft"))
        rows = tuple(replace(shortest, copies=row.copies) for row in case.examples)
        yield replace(case, examples=rows)


def _tokens_for_options(free: dict[str, Option], case: Case) -> Iterator[Case]:
    """Yield the case with one option fewer and longer rows.

    An option may matter only because it makes short rows longer, as a start token does.
    """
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
    all_but_one = (rows[:i] + rows[i + 1 :] for i in range(len(rows)))
    for kept in (rows[:1], rows[-1:], rows[:half], rows[half:], *all_but_one):
        if kept:
            yield replace(case, examples=kept)


def _smaller_options(free: dict[str, Option], case: Case) -> Iterator[Case]:
    for name, option in free.items():
        value = case.options.get(name)
        if option.size and type(value) is int:
            for smaller in sorted(c for c in option.choices if type(c) is int and c < value)[:3]:
                yield case.with_options({name: smaller})


def _below(number: int) -> list[int]:
    """Return smaller numbers to try, boldest first. Repeated calls bisect to the least one."""
    steps = [number - (number >> shift) for shift in range(1, number.bit_length())]
    powers = [(1 << bits) + extra for bits in (7, 8, 11, 15, 16) for extra in (0, 1, 2)]
    tries = [0, 1, 2, *powers, *steps[:6], number - 1 if number < 128 else 0]
    return [n for n in dict.fromkeys(tries) if 0 <= n < number]


def _simpler(row: Example, kind: Kind) -> Iterator[Example]:
    """Yield the row with fewer segments, then with fewer copies, then with a shorter segment."""
    turns = [index for index, segment in enumerate(row.segments) if segment.role != "rejected"]
    if kind == "sft":
        yield Example(completion=row.length, copies=row.copies)
        if len(turns) > 2:
            for prompt in (row.segments[0].length, max(row.length - 1, 0)):
                yield Example(prompt=prompt, completion=row.length - prompt, copies=row.copies)
    yield from (replace(row, copies=copies) for copies in _below(row.copies) if copies)
    # Later turns come first, since one that becomes empty is removed.
    for index in (*turns[:1:-1], *turns[:2], *range(len(turns), len(row.segments))):
        yield from (row.resized({index: n}) for n in _below(row.segments[index].length))


def _shorter_rows(case: Case) -> Iterator[Case]:
    for index, row in enumerate(case.examples):
        for example in _simpler(row, case.kind):
            if example.empty_parts(case.kind) <= row.empty_parts(case.kind):
                examples = (*case.examples[:index], example, *case.examples[index + 1 :])
                yield replace(case, examples=examples)


def _everything_shorter(free: dict[str, Option], case: Case) -> Iterator[Case]:
    """Yield the case with every row one token shorter, with and without a lower `max_length`.

    Some faults need rows to stay level with the limit, or with each other.
    """
    if case.size > 1000:
        return
    limit = case.options.get("max_length") if "max_length" in free else None
    for index in (1, 0):
        rows = tuple(
            row.resized(
                {i: s.length - 1 for i, s in enumerate(row.segments) if i == index and s.length > 1}
            )
            for row in case.examples
        )
        shorter = replace(case, examples=rows)
        if isinstance(limit, int) and any(
            type(other) is int and other < limit for other in free["max_length"].choices
        ):
            yield shorter.with_options({"max_length": limit - 1})
        yield shorter
