"""Hypothesis strategies, for properties of your own.

They draw lengths and then assign ids, so every token in a list of rows is different, and a
failure shrinks to a few short rows.
"""

from hypothesis import strategies as st

from seqcheck.core.case import Case, Kind
from seqcheck.core.example_shapes import examples_of
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding
from seqcheck.core.policy import Policy
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source

__all__ = ["layouts", "preference_rows", "sft_rows"]

_Rows = list[dict[str, list[int]]]


def sft_rows(
    *, max_rows: int = 8, max_tokens: int = 8, eos_token_id: int | None = None
) -> st.SearchStrategy[_Rows]:
    """Draw rows of `input_ids` and unshifted `labels`, in which prompts are masked with -100."""
    return _rows("sft", max_rows, max_tokens, eos_token_id)


def preference_rows(
    *, max_rows: int = 8, max_tokens: int = 8, eos_token_id: int | None = None
) -> st.SearchStrategy[_Rows]:
    """Draw rows of `prompt_ids`, `chosen_ids` and `rejected_ids`. An EOS adds one token."""
    return _rows("preference", max_rows, max_tokens, eos_token_id)


def _rows(kind: Kind, max_rows: int, max_tokens: int, eos: int | None) -> st.SearchStrategy[_Rows]:
    drawn = cases(kind=kind, max_rows=max_rows, max_tokens=max_tokens)
    return drawn.map(lambda case: token_rows(Source(case, Encoding(eos_token_id=eos), Policy())))


def cases(*, kind: Kind = "sft", max_rows: int = 8, max_tokens: int = 8) -> st.SearchStrategy[Case]:
    """Draw cases with no options and no empty rows, none longer than `max_tokens`."""
    shortest = 1 if kind == "sft" else 2
    if max_rows < 1 or max_tokens < shortest:
        raise ValueError(
            "max_rows starts at 1, and max_tokens at 1, or at 2 where prompts are needed"
        )
    lengths = {*range(shortest, min(max_tokens, 64) + 1), *(max_tokens >> n for n in range(4))}
    examples = st.sampled_from(
        examples_of(kind, tuple(sorted(n for n in lengths if n >= shortest)))
    )
    rows = st.lists(examples, min_size=1, max_size=max_rows)
    return rows.map(lambda examples: Case(examples=tuple(examples), kind=kind))


@st.composite
def layouts(draw: st.DrawFn, *, max_world_size: int = 8) -> Layout:
    """Draw layouts of at most `max_world_size` ranks, with sizes that need not be powers of two."""
    sizes = {}
    room = max_world_size
    for axis in draw(st.permutations(["cp", "sp", "tp", "pp", "dp"])):
        sizes[axis] = draw(st.integers(1, min(room, 4)))
        room //= sizes[axis]
    return Layout(**sizes)
