"""Hypothesis strategies, for seqcheck's own search and for properties of your own.

They draw lengths and then assign ids, so every token in a list of rows is different, and a
failure shrinks to a few short rows.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from math import prod

from hypothesis import strategies as st

from seqcheck.core.case import Case, Example, Kind, Value
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import TargetSpec
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source

__all__ = ["layouts", "preference_rows", "sft_rows"]

_Rows = list[dict[str, list[int]]]


def sft_rows(
    *, max_rows: int = 8, max_tokens: int = 8, eos_token_id: int | None = None
) -> st.SearchStrategy[_Rows]:
    """Rows of `input_ids` and unshifted `labels`, in which prompts are masked with -100."""
    return _rows("sft", max_rows, max_tokens, eos_token_id)


def preference_rows(
    *, max_rows: int = 8, max_tokens: int = 8, eos_token_id: int | None = None
) -> st.SearchStrategy[_Rows]:
    """Rows of `prompt_ids`, `chosen_ids` and `rejected_ids`. The end token is one token more."""
    return _rows("preference", max_rows, max_tokens, eos_token_id)


def _rows(kind: Kind, max_rows: int, max_tokens: int, eos: int | None) -> st.SearchStrategy[_Rows]:
    drawn = cases(kind=kind, max_rows=max_rows, max_tokens=max_tokens)
    return drawn.map(lambda case: token_rows(Source(case, Encoding(eos_token_id=eos), Policy())))


def cases(*, kind: Kind = "sft", max_rows: int = 8, max_tokens: int = 8) -> st.SearchStrategy[Case]:
    """Cases with no options and no empty rows, none longer than `max_tokens`."""
    if max_rows < 1 or max_tokens < (1 if kind == "sft" else 2):
        raise ValueError(
            "max_rows starts at 1, and max_tokens at 1, or at 2 where prompts are needed"
        )
    shortest = 1 if kind == "sft" else 2
    lengths = {*range(shortest, min(max_tokens, 64) + 1), *(max_tokens >> n for n in range(4))}
    examples = _examples(kind, tuple(sorted(n for n in lengths if n >= shortest)))
    rows = st.lists(examples, min_size=1, max_size=max_rows)
    return rows.map(lambda examples: Case(examples=tuple(examples), kind=kind))


@st.composite
def layouts(draw: st.DrawFn, *, max_world_size: int = 8) -> Layout:
    """Layouts of at most so many ranks, with sizes that need not be powers of two."""
    sizes, room = {}, max_world_size
    for axis in draw(st.permutations(["cp", "sp", "tp", "pp", "dp"])):
        sizes[axis] = draw(st.integers(1, min(room, 4)))
        room //= sizes[axis]
    return Layout(**sizes)


@cache
def _examples(kind: Kind, lengths: tuple[int, ...]) -> st.SearchStrategy[Example]:
    """One draw gives a whole example. A length that is listed twice is drawn twice as often."""
    return st.sampled_from(
        [example for length in lengths for example in _shapes(kind, length, lengths)]
    )


def _shapes(kind: Kind, length: int, lengths: tuple[int, ...]) -> list[Example]:
    if kind != "sft":
        prompts = [
            min(max(prompt, 1), max(length - 1, 1)) for prompt in (1, 2, length // 2, length - 1)
        ]
        others = lengths[:: 1 + len(lengths) // 24] if kind == "preference" else (0,)
        return [
            Example(
                prompt=prompt,
                completion=max(length - prompt, 1),
                rejected=other and max(other - prompt, 1),
            )
            for prompt in prompts
            for other in others
        ]
    prompts = [min(prompt, length) for prompt in (0, 1, 0, 2, length // 2, length - 1, 1, length)]
    shapes = [Example(prompt=prompt, completion=length - prompt) for prompt in prompts]
    if length < 4:
        return [*shapes, shapes[0], shapes[0]]
    turns = (
        Example(prompt=p, completion=1, second_prompt=1, second_completion=length - p - 2)
        for p in (0, 1)
    )
    return [*shapes, *turns]


def _value(option: Option) -> st.SearchStrategy[Value]:
    """Choices are equally likely, except that a size option has its default a third of the time."""
    others = option.choices[1:]
    defaults = max(len(others) // 2, 1) if option.size and not option.neutral else 1
    if option.neutral:
        defaults = 2 * len(others)  # Each of these costs a run of its own.
    elif option.unusual:
        defaults = 4 * len(others)  # These turn every finding into a warning.
    return st.sampled_from((option.default,) * defaults + others)


def _stretched(examples: list[Example], tokens: int) -> list[Example]:
    """The examples, repeated and made longer until they hold more than this many tokens."""
    if sum(example.length for example in examples) > tokens:
        return examples
    examples = (examples * 9)[: max(len(examples), 9)]
    factor = tokens // sum(example.length for example in examples) + 1
    return [
        Example(
            prompt=example.prompt * factor,
            completion=(example.length - example.prompt) * factor + index,
        )
        for index, example in enumerate(examples)
    ]


def for_target(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value]
) -> st.SearchStrategy[Case]:
    """The search's cases: options first, then rows that fall under, at and over the limit."""
    values = {option.name: _value(option) for option in spec.options if option.name not in fixed}
    kinds = st.sampled_from(spec.inputs.kinds)
    counts = st.sampled_from((2, 1, 2, 3, 3, 4, 5, 6, 7, 8))
    # Mostly enough for several steps and for two shuffles to differ, and now and then very few.
    samples = st.sampled_from(
        (*range(9, spec.inputs.sampler_examples + 1),) * 2 + (1, 1, 2, 3, 4, 5, 7, 8)
    )
    rarely = st.sampled_from((False,) * 11 + (True,))

    @st.composite
    def draw_case(draw: st.DrawFn) -> Case:
        kind = draw(kinds)
        options = {name: draw(value) for name, value in values.items()} | dict(fixed)
        limit = options.get("max_length", template.declared.get("max_length"))
        near: tuple[int, ...] = ()
        if isinstance(limit, int) and limit <= min(spec.inputs.longest_row, 64):
            near = (max(limit - 1, 1), limit, limit + 1, limit + 3, 2 * limit + 1)
        example = _examples(kind, (2, 1, 3, 2, 3, 4, 5, 6, 7, 8, 11, *near))
        examples = [draw(example) for _ in range(draw(counts))]
        if spec.inputs.sampler_examples:
            examples = [Example(completion=1, copies=draw(samples))]
        if spec.inputs.min_tokens_options:
            sizes = (options[name] for name in spec.inputs.min_tokens_options)
            examples = _stretched(
                examples, template.layout.dp * prod(n for n in sizes if isinstance(n, int))
            )
        if spec.inputs.empty_rows and draw(rarely):
            row = draw(st.integers(0, len(examples) - 1))
            segment = draw(st.sampled_from((0, 1)))
            examples[row] = Example() if kind == "sft" else examples[row].resized({segment: 0})
        return spec.normalise(
            replace(template, kind=kind, examples=tuple(examples), options=options)
        )

    return draw_case()
