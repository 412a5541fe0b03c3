"""The ways in which generated examples divide their length between prompt and completion."""

from functools import cache

from seqcheck.core.case import Example, Kind, Role, Segment

_BEFORE_THE_ANSWER: list[list[tuple[Role, int]]] = [
    [],
    [("system", 1), ("user", 1)],
    [],
    [("user", 1), ("assistant", 1), ("tool", 1)],
    [("user", 1), ("assistant", 0), ("user", 1), ("assistant", 1), ("user", 1)],
]


def plain_example(kind: Kind, completion: int, prompt: int = 1, copies: int = 1) -> Example:
    """Return a single-turn example. A preference pair gets a rejected answer of one token."""
    rejected = int(kind == "preference")
    return Example(prompt=prompt, completion=completion, rejected=rejected, copies=copies)


@cache
def examples_of(kind: Kind, lengths: tuple[int, ...]) -> list[Example]:
    """Return examples of these lengths to draw from. A length listed twice is twice as likely."""
    return [example for length in lengths for example in _shapes(kind, length, lengths)]


def as_conversation(example: Example, turn: int) -> Example:
    """Return the example's tokens rearranged as one of several conversations, chosen by `turn`.

    The forms are: unchanged; after a system prompt; with a tool's result; and three turns, of which
    the first answer is empty.
    """
    before = _BEFORE_THE_ANSWER[turn % len(_BEFORE_THE_ANSWER)]
    left = example.length - sum(length for _, length in before)
    if not before or left < 1:
        return example
    messages: list[tuple[Role, int]] = [*before, ("assistant", left)]
    return Example.of(*(Segment(role, length, role == "assistant") for role, length in messages))


def _shapes(kind: Kind, length: int, lengths: tuple[int, ...]) -> list[Example]:
    """Return the examples of one length. A pair's rejected answer takes each of `lengths`."""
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
