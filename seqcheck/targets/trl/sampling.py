"""Trains on scripted generation, tools and rewards. It is plain: `seqcheck script` pastes it."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from seqcheck.exact.gathering import from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.recipe import run_trainer
from seqcheck.tiny.models import (
    CHAT_TEMPLATE,
    TOOL_CALLS,
    VOCABULARY,
    backbone_of,
    save_on_this_rank,
    tiny_model,
)
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

TOOL_TEMPLATE = CHAT_TEMPLATE.replace("{% generation %}", "{% generation %}" + TOOL_CALLS)
TOOL_NAME = "look_up"


@dataclass
class ScriptedCompletion:
    prompt: list[int]
    round: int
    """The number of the call to `generate` that began this completion."""
    ends_unpadded: bool
    """The prompt's last cell was not padding."""
    tokens: list[int]
    sampled: list[bool]
    """For each token, False if a tool or the template gave it."""
    call: int | None
    """If the completion calls the tool, its first token."""
    is_continued: bool = True
    """After the tool's output, generation was given the same tokens as it had produced."""


class GradientPass(NamedTuple):
    """A forward pass, with its last hidden states and the gradient that reached them."""

    step: int
    tokens: Any
    mask: Any
    hidden: Any
    gradient: Any


@dataclass
class RankRollouts:
    """What one rank sampled, rewarded and trained on."""

    completions: list[ScriptedCompletion] = field(default_factory=list)
    rewarded: list[tuple[int, int, int]] = field(default_factory=list)
    """What a reward function got together: the first words of a prompt and of a completion, and
    the record's own column."""
    passes: list[GradientPass] = field(default_factory=list)


def train_on_rollouts(
    record: Record,
    lengths: dict[int, int],
    limit: int,
    first_sampled: int,
    reward_funcs: int = 0,
    calls_tools: bool = False,
    evaluates_first: bool = False,
    **job: Any,
) -> None:
    """Train for an epoch on scripted completions, and record every rank's rollouts.

    A trainer with no `reward_funcs` is given a teacher. `job` goes to `run_trainer`.
    """
    import torch.distributed as dist

    rank, ranks = (dist.get_rank(), dist.get_world_size()) if "launch" in job else (0, 1)
    fresh = iter(range(first_sampled + rank, VOCABULARY, ranks))
    own = RankRollouts()
    pad = job["tokenizer_options"]["pad_token_id"]
    script = ScriptedGeneration(lengths, fresh, limit, pad, calls_tools, own.completions)

    def with_rewards_or_teacher(model: Any, tokenizer: Any, config: Any) -> dict[str, Any]:
        tokenizer.padding_side = "left"
        more = {"processing_class": tokenizer}
        if config.beta:  # TRL loads its reference model from the policy's path.
            save_on_this_rank(model, config.output_dir)
            model.config._name_or_path = config.output_dir
        if reward_funcs:
            more["reward_funcs"] = [reward_function(n, own.rewarded) for n in range(reward_funcs)]
        else:
            more["teacher_model"] = teacher = tiny_teacher()
            teacher.generate = script.generate
        if calls_tools:
            if tokenizer.chat_template == CHAT_TEMPLATE:
                tokenizer.chat_template = TOOL_TEMPLATE
            tokenizer.response_schema = {"type": "object"}
            more["tools"] = [tool_of(script.next_word)]
            # In trl 1.8.0, among others, the parser needs jmespath.
            parsing: Any = {"parse_response": script.parse, "is_jmespath_available": lambda: True}
            module, trainer, _ = job["classes"]
            home = getattr(import_module(module), trainer).__module__
            undo.enter_context(patch.multiple(home, create=True, **parsing))
        return more

    def train(trainer: Any, model: Any, dataset: Any) -> None:
        model.generate = script.generate
        if evaluates_first:
            trainer.evaluate(dataset.take(1))
            own.completions.clear()
            own.rewarded.clear()
        watch_gradients(trainer, model, own.passes)
        trainer.train()
        record.rollouts = from_every_rank(own)

    with ExitStack() as undo:
        run_trainer(record, with_rewards_or_teacher, train, **job)


def tiny_teacher() -> Any:
    """Return the tiny model with another head, so that it disagrees with the student."""
    teacher = tiny_model()
    teacher.lm_head.weight.data = teacher.lm_head.weight.data.roll(1, dims=1)
    return teacher.eval()


def watch_gradients(trainer: Any, model: Any, passes: list[GradientPass]) -> None:
    """Add each of the model's forward passes to `passes`, once its gradient is known."""

    def after_backbone(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not (hidden := output[0]).requires_grad:
            return
        tokens = args[0] if args else kwargs["input_ids"]
        if (mask := kwargs.get("attention_mask")) is None:
            mask = tokens.new_ones(tokens.shape)
        step = trainer.state.global_step
        seen = (step, tokens.cpu().clone(), mask.cpu().clone(), hidden.detach().cpu())
        hidden.register_hook(lambda gradient: passes.append(GradientPass(*seen, gradient.cpu())))

    backbone_of(model).register_forward_hook(after_backbone, with_kwargs=True)


@dataclass
class ScriptedGeneration:
    """Stands in for `model.generate`."""

    lengths: dict[int, int]
    """The number of words in each prompt's shortest completion, by the prompt's first word."""
    fresh: Iterator[int]
    """The ids to sample, each once."""
    limit: int
    pad_token_id: int
    calls_tools: bool
    completions: list[ScriptedCompletion]
    rounds: int = 0
    """How many calls have asked for new completions."""

    def next_word(self) -> int:
        if (token := next(self.fresh, None)) is None:
            raise OverflowError("Every id of the tiny model has been sampled.")
        return token

    def generate(self, input_ids: Any = None, attention_mask: Any = None, **given: Any) -> Any:
        import torch

        input_ids = given.get("inputs") if input_ids is None else input_ids
        shown = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        before = len(self.completions)
        rows = [
            self._continue(ids[mask > 0].tolist(), bool(mask[-1]))
            for ids, mask in zip(input_ids, shown, strict=True)
        ]
        self.rounds += len(self.completions) > before
        # Pad the rows that have ended, as the real `generate` does.
        padded = [row + [self.pad_token_id] * (max(map(len, rows)) - len(row)) for row in rows]
        whole = torch.cat([input_ids, input_ids.new_tensor(padded)], dim=1)
        return SimpleNamespace(sequences=whole) if given.get("return_dict_in_generate") else whole

    def _continue(self, context: list[int], ends_unpadded: bool) -> list[int]:
        """Return the tokens that follow a prompt, or that follow a tool's output."""
        called = next((each for each in self.completions if each.call in context), None)
        if called is None:
            number = len(self.completions)
            words = next((self.lengths[t] for t in context if t in self.lengths), 1) + number % 3
            words -= number % 4 == 3  # With prompts of one word, some completions are only EOS.
            new = [*(self.next_word() for _ in range(min(words, self.limit))), EOS][: self.limit]
            is_call = self.calls_tools and number % 3 < 2 and words and new[-1] == EOS
            call = new[0] if is_call else None
            sampled = [True] * len(new)
            self.completions.append(
                ScriptedCompletion(context, self.rounds, ends_unpadded, new, sampled, call)
            )
            return new
        new = [self.next_word(), EOS]
        given = context[len(called.prompt) :]
        so_far = called.prompt + called.tokens
        called.is_continued = context[: len(so_far)] == so_far
        called.sampled += [False] * (len(given) - len(called.tokens)) + [True] * len(new)
        called.tokens = given + new
        return new

    def parse(self, _: Any, ids: list[int], **__: Any) -> dict[str, Any]:
        """Stands in for TRL's parser, which would look for a model's own markup of a call."""
        text = " ".join(word(token) for token in ids if token >= FIRST_TRACED)
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if any(each.call in ids for each in self.completions):
            call = {"type": "function", "function": {"name": TOOL_NAME, "arguments": {}}}
            message["tool_calls"] = [call]
        return message


def tool_of(next_word: Callable[[], int]) -> Any:
    def look_up() -> str:
        """Looks something up."""
        return f" {word(next_word())}"

    return look_up


def first_word(text: Any) -> int:
    """Return the id of the first word of a text or of a chat, or 0 if it has none."""
    found = re.search(r"t(\d+);", str(text))
    return int(found[1]) if found else 0


def reward_of(prompt: int, completion: int, function: int = 0) -> float | None:
    """Return a reward made from the first words, so that hardly any two are equal. The second
    function gives some completions None, which TRL documents for a reward that does not apply."""
    if function and completion % 3 == 0:
        return None
    return (7 * prompt + (13 + function) * completion) % 17 / 4 + completion / 1000


def reward_function(number: int, calls: list[tuple[int, int, int]]) -> Any:
    """Return a reward function that adds what it is given to `calls`."""

    def reward(prompts: list[Any], completions: list[Any], answer: list[int], **_: Any) -> Any:
        given = [*zip(map(first_word, prompts), map(first_word, completions), answer, strict=True)]
        calls.extend(given)
        return [reward_of(prompt, completion, number) for prompt, completion, _ in given]

    reward.__name__ = f"reward_{number}"
    return reward
