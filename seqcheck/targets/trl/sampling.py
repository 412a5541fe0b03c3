"""Scripted generation, tools and rewards. All of it is plain: `seqcheck script` pastes it."""

import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from seqcheck.tiny.models import CHAT_TEMPLATE
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

TOOL_TEMPLATE = CHAT_TEMPLATE.replace(
    "{% generation %}",
    "{% generation %}{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }} {{ call.function.arguments | tojson }} {% endfor %}",
)


class ScriptedGeneration:
    """Stands in for `model.generate`. Every token that it samples is one of `fresh`.

    `lengths` has the words of each prompt's shortest completion, by the prompt's first word.
    """

    def __init__(self, lengths: dict[int, int], fresh: Iterator[int], calls_tools: bool) -> None:
        self.lengths, self.fresh, self.calls_tools = lengths, fresh, calls_tools
        self.samples: list[dict[str, Any]] = []
        self.rounds = 0
        """How many times it was asked for new completions."""
        self.rewarded: list[tuple[int, int, int]] = []
        self.pad_token_id = self.limit = 0

    def forget(self) -> None:
        self.samples.clear()
        self.rewarded.clear()
        self.rounds = 0

    def _word(self) -> int:
        if (token := next(self.fresh, None)) is None:
            raise OverflowError("Every id of the tiny model has been sampled.")
        return token

    def generate(self, input_ids: Any = None, attention_mask: Any = None, **given: Any) -> Any:
        import torch

        input_ids = given.get("inputs") if input_ids is None else input_ids
        shown = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        before = len(self.samples)
        rows = [
            self._continue(ids[mask > 0].tolist(), bool(mask[-1]))
            for ids, mask in zip(input_ids, shown, strict=True)
        ]
        self.rounds += len(self.samples) > before
        # As `generate` does, it pads the rows that have ended.
        padded = [row + [self.pad_token_id] * (max(map(len, rows)) - len(row)) for row in rows]
        whole = torch.cat([input_ids, input_ids.new_tensor(padded)], dim=1)
        return SimpleNamespace(sequences=whole) if given.get("return_dict_in_generate") else whole

    def _continue(self, context: list[int], ends_unpadded: bool) -> list[int]:
        sample = next((s for s in self.samples if s["call"] in context), None)
        if sample is None:
            number = len(self.samples)
            words = next((self.lengths[t] for t in context if t in self.lengths), 1) + number % 3
            words -= number % 4 == 3  # With prompts of one word, some end at once.
            sample = {"prompt": context, "round": self.rounds, "ends_unpadded": ends_unpadded}
            new = [*(self._word() for _ in range(min(words, self.limit))), EOS][: self.limit]
            is_call = self.calls_tools and number % 3 < 2 and words and new[-1] == EOS
            self.samples.append(sample | {"tokens": new, "call": new[0] if is_call else None})
            self.samples[-1]["sampled"] = [True] * len(new)
            return new
        new, given = [self._word(), EOS], context[len(sample["prompt"]) :]
        so_far = sample["prompt"] + sample["tokens"]
        sample["is_continued"] = context[: len(so_far)] == so_far
        sample["sampled"] += [False] * (len(given) - len(sample["tokens"])) + [True] * len(new)
        sample["tokens"] = given + new
        return new

    def parse(self, _: Any, ids: list[int], **__: Any) -> dict[str, Any]:
        """Stands in for TRL's parser, which would look for a model's own markup of a call."""
        text = " ".join(word(token) for token in ids if token >= FIRST_TRACED)
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if any(sample["call"] in ids for sample in self.samples):
            call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
            message["tool_calls"] = [call]
        return message

    def tool(self) -> Any:
        def look_up() -> str:
            """Looks something up."""
            return f" {word(self._word())}"

        return look_up


def first_word(text: Any) -> int:
    """The id of the first word of a text or of a chat, or 0 if it has none."""
    found = re.search(r"t(\d+);", str(text))
    return int(found[1]) if found else 0


def reward_of(prompt: int, completion: int, function: int = 0) -> float | None:
    """From the first words, so that hardly any two are equal. The second function does not apply
    to every completion, which TRL documents as a reward of None."""
    if function and completion % 3 == 0:
        return None
    return (7 * prompt + (13 + function) * completion) % 17 / 4 + completion / 1000


def reward_function(number: int, calls: list[tuple[int, int, int]]) -> Any:
    """It notes what it is given together: a prompt, a completion, and the record's own column."""

    def reward(prompts: list[Any], completions: list[Any], answer: list[int], **_: Any) -> Any:
        given = [*zip(map(first_word, prompts), map(first_word, completions), answer, strict=True)]
        calls.extend(given)
        return [reward_of(prompt, completion, number) for prompt, completion, _ in given]

    reward.__name__ = f"reward_{number}"
    return reward
