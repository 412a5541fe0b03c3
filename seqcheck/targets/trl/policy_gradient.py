"""The driver of GRPO and RLOO, which differ in their advantage and their divisor."""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Array, Observation, Recipe
from seqcheck.core.options import like, option, pad_to_multiple_of
from seqcheck.core.rollouts import Rollouts, Sample
from seqcheck.core.spec import Observes, Refusal
from seqcheck.targets.driver import Job
from seqcheck.targets.rollout_matching import (
    prompts_of,
    token_names,
    with_cues,
    with_estimate,
    with_shares,
)
from seqcheck.targets.trainer.options import Changes, Needs
from seqcheck.targets.trl import chat_markup
from seqcheck.targets.trl.rollout_driver import RolloutDriver, RolloutOptions, samples_of, source_of
from seqcheck.targets.trl.sampling import TOOL_NAME, TOOL_TEMPLATE, RankRollouts, reward_of
from seqcheck.targets.trl.trl_releases import GRPO_AND_RLOO
from seqcheck.tiny.models import tiny_tokenizer
from seqcheck.trace.rows import text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

PARSER = "with tools, seqcheck says which completions are calls, in place of TRL's parser"
REWARD_WEIGHTS = (1.0, 0.5)
MOST_COMPLETIONS = 16
"""Prompts beyond so many completions are left out, unless one generation batch has more."""
CHAT = ("conversational",)
SHORT_LIMITS = (2, 3, 4, 7)
ROOM_FOR_TOOLS = 64
"""The default `max_completion_length` under a user's template, whose tool turn may be long."""
NO_TOOLS = Refusal(
    "chat template (does not support tool|is not (training|prefix)-)", {"tools": (True,)}
)


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(RolloutOptions, ABC):
    format: str = option("text", "conversational")
    num_generations: int = option(2, 3, 4, size=True)
    """The batch size is multiplied until these divide the generation batch, as TRL requires."""
    steps_per_generation: int | None = option(None, None, 1, 2, 4, size=True)
    num_iterations: int = option(1, 1, 2, size=True)
    max_completion_length: int = option(16, *SHORT_LIMITS, size=True)
    mask_truncated_completions: bool = option(False, True)
    beta: float = option(0.0, 0.0, 0.5, open=True)
    temperature: float = option(1.0, 0.5, open=True)
    reward_funcs: int = option(1, 2)
    tools: bool = option(False, True, needs={"format": CHAT})
    pad_to_multiple_of: int | None = like(pad_to_multiple_of(), choices=(None, 4))
    shuffle_dataset: bool = option(True, False)
    do_eval: bool = option(False, False, False, True)
    """A prompt is evaluated before training, which must neither crash nor change the training."""

    @property
    def micro_batches(self) -> int:
        """The number of one rank's micro-batches that a generation batch fills."""
        return self.steps_per_generation or self.gradient_accumulation_steps

    @abstractmethod
    def advantages(self, rewards: list[float], groups: list[int]) -> Array:
        """Return the advantages that one generation batch should have."""

    @abstractmethod
    def divisor(self) -> str:
        """Return what the loss is documented to divide by."""


class PolicyGradient(RolloutDriver):
    name: str
    options: type[PolicyOptions]

    def __init__(self, job: Job, trainer: Any = None) -> None:
        GRPO_AND_RLOO.require(f"trl.{self.name.lower()}")
        super().__init__(job, "trl", f"{self.name}Trainer", f"{self.name}Config", trainer)
        later = (
            "steps_per_generation", "num_iterations", "mask_truncated_completions",
            "pad_to_multiple_of", "shuffle_dataset",
        )  # fmt: skip
        has_tools = "tools" in inspect.signature(self.stock_trainer).parameters
        # The first of these values is tried first, and a tool's turn meets most of a template.
        tools: Needs = {"tools": (True, False)} if has_tools else {}
        longest = ROOM_FOR_TOOLS if chat_markup.chosen_template(job) else 16
        changes = {
            "format": chat_markup.formats_for(job, ("text", *CHAT), CHAT),
            "template": chat_markup.template_option(job, {"format": CHAT}, tools),
            "max_completion_length": (longest, *SHORT_LIMITS),
            **self.where_present(*later),
            "tools": has_tools,
            # Trainer refuses to evaluate before it has trained, under any ZeRO stage below 3.
            "do_eval": self.engine.name not in ("zero0", "zero1", "zero2") or (False,),
        } | self.own_changes()
        parser = (PARSER,) if has_tools else ()
        self.spec = self.rollout_spec(self.options, changes, Observes.ADVANTAGES, parser)

    def own_changes(self) -> Changes:
        """Return what this release offers of the options that only this trainer has."""
        return {}

    def _prepared(self, case: Case) -> tuple[PolicyOptions, Source]:
        """Return options whose batch size suits TRL, and prompts that fill a generation batch."""
        options = self.options.of(self.spec.values(case))
        batches = options.micro_batches * case.layout.dp
        size = lcm(options.per_device_train_batch_size * batches, options.num_generations)
        options = replace(
            options,
            per_device_train_batch_size=size // batches,
            one_micro_batch=options.one_micro_batch and not options.steps_per_generation,
        )
        least = size // options.num_generations
        most = max(least, MOST_COMPLETIONS // options.num_generations)
        examples = (case.examples * least)[: min(max(len(case.examples), least), most)]
        chat = options.format == "conversational"
        case = replace(case, examples=examples)
        return options, source_of(case, options, chat=chat, tools=options.tools)

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options, source = self._prepared(case)
        config = {
            "reward_weights": list(REWARD_WEIGHTS[: options.reward_funcs]),
            "per_device_eval_batch_size": options.num_generations,
        }
        rows = [
            {"prompt": text["prompt"], "answer": int(row.messages[0].tokens[0])}
            for text, row in zip(text_rows(source, split=True), source.rows, strict=True)
        ]
        return self.planned_rollouts(
            source,
            options,
            rows,
            config,
            limit=options.max_completion_length,
            reward_funcs=options.reward_funcs,
            calls_tools=options.tools,
            evaluates_first=options.do_eval,
        )

    def scored(self, case: Case, ranks: list[RankRollouts]) -> Rollouts:
        from seqcheck.targets.trl.scoring import of_policy_gradient, scored_rows

        options, source = self._prepared(case)
        prompts = with_cues(source, prompts_of(source))
        generated, wrong = samples_of(ranks, prompts, options.max_completion_length)
        rounds = defaultdict(list)
        for sample, example, number in generated:
            rounds[number].append((sample, example))
        batches = [_rewarded(options, members) for members in rounds.values()]
        samples = [sample for batch in batches for sample in batch]
        scored = scored_rows(ranks, of_policy_gradient(options.temperature))
        rows = with_shares(scored, samples, options.max_completion_length)
        return Rollouts(
            samples=tuple(samples),
            rows=tuple(with_estimate(rows, batches)),
            divisor=options.divisor(),
            names=token_names(prompts, samples, options.pad_id, source.encoding.markup),
            tool_turn=_tool_turn(source) if options.tools else None,
            wrong_prompts=wrong,
            wrong_rewards=tuple(_wrongly_rewarded(ranks, samples)),
        )


def _tool_turn(source: Source) -> tuple[int, ...] | None:
    markup = source.encoding.markup
    tokenizer = (
        chat_markup.tokenizer_of(markup) if markup else tiny_tokenizer(template=TOOL_TEMPLATE)
    )
    return chat_markup.tool_turn(tokenizer, TOOL_NAME)


def _rewarded(options: PolicyOptions, members: list[tuple[Sample, int]]) -> list[Sample]:
    """Return one generation batch's samples, each with the advantage that it should have."""
    rewards = [
        sum(
            weight * (reward_of(*_first_words(sample), function) or 0)
            for function, weight in enumerate(REWARD_WEIGHTS[: options.reward_funcs])
        )
        for sample, _ in members
    ]
    advantages = options.advantages(rewards, [example for _, example in members])
    return [
        replace(
            sample,
            advantage=float(advantage),
            is_masked=options.mask_truncated_completions and sample.tokens[-1] != EOS,
            uses=options.num_iterations,
        )
        for (sample, _), advantage in zip(members, advantages, strict=True)
    ]


def _first_words(sample: Sample) -> tuple[int, int]:
    """Return the first word of the prompt and of the completion, or 0 where there is none."""
    parts = (sample.prompt, sample.tokens)
    prompt, completion = (next((t for t in ids if t >= FIRST_TRACED), 0) for ids in parts)
    return prompt, completion


def _wrongly_rewarded(ranks: list[RankRollouts], samples: list[Sample]) -> list[str]:
    """Describe each time that a reward function was given parts of different rollouts."""
    own = {_first_words(sample) for sample in samples}
    return [
        "A reward function is given a completion beside another's prompt."
        if answer == prompt
        else "A reward function is given a prompt beside another record's columns."
        for rank in ranks
        for prompt, completion, answer in rank.rewarded
        if answer != prompt or (prompt, completion) not in own
    ]
