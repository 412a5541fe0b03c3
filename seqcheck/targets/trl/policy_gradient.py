"""The recipe and the driver of GRPO and RLOO, which differ in their advantage and their divisor."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace
from math import lcm
from typing import Any
from unittest.mock import patch

from seqcheck.core.case import Case
from seqcheck.core.observation import Array, Observation, Recipe
from seqcheck.core.options import Option, like, option, pad_to_multiple_of
from seqcheck.core.rollouts import Rollouts, Sample
from seqcheck.core.spec import Observes
from seqcheck.targets.driver import Job
from seqcheck.targets.recipe import Record
from seqcheck.targets.rollout_matching import (
    matched,
    prompts_of,
    token_names,
    with_estimate,
    with_shares,
)
from seqcheck.targets.trl.rollout_driver import (
    RolloutDriver,
    RolloutOptions,
    samples_of,
    source_of,
)
from seqcheck.targets.trl.rollout_training import run_on_rollouts
from seqcheck.targets.trl.sampling import ScriptedGeneration, reward_function, reward_of
from seqcheck.trace.rows import text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

PARSER = "with tools, seqcheck says which completions are calls, in place of TRL's parser"
REWARD_WEIGHTS = (1.0, 0.5)
MOST_COMPLETIONS = 16
"""Prompts beyond so many completions are left out, unless one generation batch has more."""
_CHATS = {"format": ("conversational",)}


@dataclass(frozen=True, kw_only=True)
class PolicyOptions(RolloutOptions):
    format: str = option("text", "conversational")
    num_generations: int = option(2, 3, 4, size=True)
    """The batch size is multiplied until these divide the generation batch, as TRL requires."""
    steps_per_generation: int | None = option(None, None, 1, 2, 4, size=True)
    num_iterations: int = option(1, 1, 2, size=True)
    max_completion_length: int = option(16, 2, 3, 4, 7, size=True)
    mask_truncated_completions: bool = option(False, True)
    beta: float = option(0.0, 0.0, 0.5, open=True)
    temperature: float = option(1.0, 0.5, open=True)
    reward_funcs: int = option(1, 2)
    tools: bool = option(False, True, needs=_CHATS)
    pad_to_multiple_of: int | None = like(pad_to_multiple_of(), choices=(None, 4))
    shuffle_dataset: bool = option(True, False)
    do_eval: bool = option(False, False, False, True)
    """A prompt is evaluated before training, which must neither crash nor change the training."""

    @property
    def micro_batches(self) -> int:
        """Those of one rank that a generation batch fills."""
        return self.steps_per_generation or self.gradient_accumulation_steps


def train_policy(
    record: Record, name: str, reward_funcs: int, trainer_class: Any = None, **job: Any
) -> None:
    """`name` is `GRPO` or `RLOO`."""
    from contextlib import ExitStack

    import trl

    def build(
        model: Any, script: ScriptedGeneration, given: dict[str, Any], arguments: dict[str, Any]
    ) -> Any:
        stock = getattr(trl, f"{name}Trainer")
        if script.calls_tools:
            # In 1.8.0, among others, its parser needs jmespath.
            parsing: Any = {"parse_response": script.parse, "is_jmespath_available": lambda: True}
            undo.enter_context(patch.multiple(stock.__module__, create=True, **parsing))
            given["tools"] = [script.tool()]
        return (trainer_class or stock)(
            model=model,
            reward_funcs=[reward_function(n, script.rewarded) for n in range(reward_funcs)],
            args=getattr(trl, f"{name}Config")(**arguments),
            **given,
        )

    with ExitStack() as undo:
        run_on_rollouts(record, build, **job)


class PolicyGradient(RolloutDriver):
    name: str
    options: type[PolicyOptions]

    def __init__(
        self, job: Job, trainer: Any, changes: dict[str, Option | tuple[Any, ...] | bool]
    ) -> None:
        import inspect

        import trl

        config, stock = (getattr(trl, self.name + part) for part in ("Config", "Trainer"))
        later = (
            "steps_per_generation", "num_iterations", "mask_truncated_completions",
            "pad_to_multiple_of", "shuffle_dataset",
        )  # fmt: skip
        offered = {name: name in config.__dataclass_fields__ for name in later}
        offered["tools"] = "tools" in inspect.signature(stock).parameters
        parser = (PARSER,) if offered["tools"] else ()
        super().__init__(job, config, self.options, offered | changes, Observes.ADVANTAGES, parser)
        self.trainer_class = trainer

    @abstractmethod
    def advantages(self, options: Any, rewards: list[float], groups: list[int]) -> Array:
        """Of one generation batch."""

    @abstractmethod
    def divisor(self, options: Any) -> str | None: ...

    def _prepared(self, case: Case) -> tuple[PolicyOptions, Source, int]:
        """The options, the prompts, which fill a generation batch, and the batch size."""
        options = self.options.of(self.spec.values(case))
        others = options.micro_batches * case.layout.dp
        size = lcm(options.per_device_train_batch_size * others, options.num_generations)
        least, most = (n // options.num_generations for n in (size, max(size, MOST_COMPLETIONS)))
        examples = (case.examples * least)[: min(max(len(case.examples), least), most)]
        chat = options.format == "conversational"
        return (
            options,
            source_of(replace(case, examples=examples), options, chat=chat),
            size // others,
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options, source, batch_size = self._prepared(case)
        config: dict[str, Any] = {"per_device_train_batch_size": batch_size}
        config["reward_weights"] = list(REWARD_WEIGHTS[: options.reward_funcs])
        config["per_device_eval_batch_size"] = options.num_generations
        if options.one_micro_batch and options.steps_per_generation:
            options = replace(options, one_micro_batch=False)
        rows = [
            {"prompt": text["prompt"], "answer": int(row.messages[0].tokens[0])}
            for text, row in zip(text_rows(source, split=True), source.rows, strict=True)
        ]
        own = {
            "name": self.name,
            "reward_funcs": options.reward_funcs,
            "calls_tools": options.tools,
            "evaluates_first": options.do_eval,
        }
        own |= {"trainer_class": self.trainer_class} if self.trainer_class else {}
        limit = options.max_completion_length
        return self.planned(
            train_policy, case, options, source, config, rows=rows, limit=limit, **own
        )

    def finish(self, case: Case, seen: Observation, others: dict[str, list[Any]]) -> None:
        from seqcheck.targets.trl import scoring

        if not (ranks := self.recorded(seen, others)):
            return
        options, source, _ = self._prepared(case)
        prompts, wrong = prompts_of(source), list[str]()
        rounds = defaultdict(list)
        for sample, example, number in samples_of(
            ranks, prompts, options.max_completion_length, wrong
        ):
            rounds[number].append((sample, example))
        batches = [self._rewarded(options, members) for members in rounds.values()]
        samples = [sample for batch in batches for sample in batch]
        rows = matched(
            scoring.scored_rows(ranks, scoring.of_policy_gradient(options.temperature)), samples
        )
        rows = with_shares(rows, samples, options.max_completion_length)
        seen.rollouts = Rollouts(
            samples=tuple(samples),
            rows=tuple(with_estimate(rows, batches)),
            divisor=self.divisor(options),
            names=token_names(prompts, samples, options.pad_id),
            wrong_prompts=tuple(wrong),
            wrong_rewards=tuple(_wrongly_rewarded(ranks, samples)),
        )

    def _rewarded(self, options: PolicyOptions, members: list[tuple[Sample, int]]) -> list[Sample]:
        rewards = [
            sum(
                weight * (reward_of(*_first_words(sample), function) or 0)
                for function, weight in enumerate(REWARD_WEIGHTS[: options.reward_funcs])
            )
            for sample, _ in members
        ]
        advantages = self.advantages(options, rewards, [example for _, example in members])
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
    parts = (sample.prompt, sample.tokens)
    prompt, completion = (next((t for t in ids if t >= FIRST_TRACED), 0) for ids in parts)
    return prompt, completion


def _wrongly_rewarded(ranks: list[dict[str, Any]], samples: list[Sample]) -> list[str]:
    own = {_first_words(sample) for sample in samples}
    return [
        "A reward function is given a completion beside another's prompt."
        if answer == prompt
        else "A reward function is given a prompt beside another record's columns."
        for rank in ranks
        for prompt, completion, answer in rank["rewarded"]
        if answer != prompt or (prompt, completion) not in own
    ]
