"""What GRPO, RLOO and GKD add to the trainer driver: options, scripted generation and samples."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from inspect import get_annotations
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import ONE_MICRO_BATCH, PAD_TOKEN_ID, Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.rollouts import Rollouts, Sample
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.targets.config_fields import with_fields
from seqcheck.targets.recipe import Record
from seqcheck.targets.rollout_matching import completion_name
from seqcheck.targets.trainer.driver import TrainerDriver, fits_model
from seqcheck.targets.trainer.excluded import OF_ROLLOUTS, OF_TRAINERS
from seqcheck.targets.trainer.options import ACCUMULATES, Changes, LoopOptions, is_half
from seqcheck.targets.trainer.set_up import prove_set_up
from seqcheck.targets.trl import chat_markup
from seqcheck.targets.trl.sampling import RankRollouts, tool_of, train_on_rollouts
from seqcheck.targets.trl.trl_releases import triton_stand_ins
from seqcheck.tiny.models import VOCABULARY
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

SCRIPTED = "generate is scripted, so that each sampled token has an id of its own"
FROZEN = "the learning rate is 0, so every importance ratio should be 1 and nothing is clipped"
IN_FP32 = "the launch's mixed precision is off, since a token's weight is read in fp32"
LONGEST = 4
"""The most words in a prompt's shortest completion. More would use up the tiny model's ids."""


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(LoopOptions):
    """Of the loop's options, only these and the engine's are searched."""

    per_device_train_batch_size: int = option(2, 1, 3, size=True)
    gradient_accumulation_steps: int = option(1, 2, 3, size=True)
    one_micro_batch: bool = like(ONE_MICRO_BATCH, needs=ACCUMULATES)
    pad_token_id: int | str = like(PAD_TOKEN_ID, neutral=False)
    gradient_checkpointing: bool = option(False, False, True)
    template: str | None = option(None)

    runs_in_half = False


class RolloutDriver(TrainerDriver):
    """A trainer that samples. Its record holds rollouts, in place of batches and steps."""

    def rollout_spec(
        self,
        options: type[RolloutOptions],
        changes: Changes,
        observes: Observes,
        stand_ins: tuple[str, ...] = (),
    ) -> TargetSpec:
        """Return the spec. `changes` are the target's own, as `Options.offered` takes them."""
        prove_set_up(self.job)
        if triton_stand_ins():
            raise Unsupported("This release computes its losses only with Triton.")
        if is_half(False):
            stand_ins += (IN_FP32,)
        if chat_markup.chosen_template(self.job):
            stand_ins += (chat_markup.WORD_LEVEL,)
        unsearched = get_annotations(LoopOptions).keys() - get_annotations(RolloutOptions)
        if self.engine.is_deepspeed:
            changes = self.deepspeed_options() | changes
        spec = self.spec_with(
            options=options.offered(**dict.fromkeys(unsearched, False) | changes),
            observes=observes | Observes.ROLLOUTS | Observes.GRADIENTS,
            inputs=Inputs(kinds=("rollout",), longest_row=0, many_rows=False, empty_rows=False),
            max_examples=40 if self.layout.world_size == 1 else 16,
            stand_ins=(SCRIPTED, FROZEN, *stand_ins),
        )
        # With `Options`, only the options that are offered count as searched.
        return with_fields(spec, self.config, Options, OF_TRAINERS | OF_ROLLOUTS)

    def planned_rollouts(
        self,
        source: Source,
        options: RolloutOptions,
        rows: list[Row],
        config: dict[str, Any],
        **own: Any,
    ) -> tuple[Observation, Recipe]:
        """Return what `plan` returns. `own` goes to `train_on_rollouts`."""
        if not fits_model(source.case, options):
            raise SetupFailed(
                f"The tiny model has only {VOCABULARY} ids. Use smaller sizes, and a lower pad id."
            )
        return self.planned(
            source.case,
            # The prompts are not the case's own examples: some are repeated, or left out.
            Observation(encoding=replace(source.encoding, rendered=())),
            options,
            lambda _: rows,
            config | {"learning_rate": 0.0},
            recipe=train_on_rollouts,
            extent="own_run",
            lengths={
                int(row.messages[0].tokens[0]): min(len(row.messages[1].tokens), LONGEST)
                for row in source.rows
            },
            first_sampled=FIRST_TRACED + source.case.size,
            **own,
        )

    @abstractmethod
    def scored(self, case: Case, ranks: list[RankRollouts]) -> Rollouts:
        """Return what should have been trained on, beside what the ranks did train on."""

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        super().finish(case, seen, record)
        if record.trainer is not None:
            seen.on_gpu = record.trainer.model.device.type == "cuda"
        if seen.crash and seen.crash.error == "OverflowError":
            raise SetupFailed(
                "A case samples more tokens than the tiny model has. Use smaller sizes."
            )
        if record.rollouts:
            seen.rollouts = self.scored(case, record.rollouts)


def source_of(case: Case, options: RolloutOptions, *, chat: bool, tools: bool = False) -> Source:
    encoding = Encoding(eos_token_id=EOS, adds_eos=True, chat=chat, pad_ids=(options.pad_id,))
    offered = [tool_of(int)] if tools else None  # Only its name and docstring are read.
    encoding = chat_markup.under_template(options.template, case, encoding, offered)
    return Source(case, encoding, Policy())


def samples_of(
    ranks: list[RankRollouts], prompts: list[tuple[int, ...]], limit: int
) -> tuple[list[tuple[Sample, int, int]], tuple[str, ...]]:
    """Return each scripted completion as a sample, with its example and its round of generation.
    Also return a sentence for each time that generation was given a wrong prompt."""
    generated = []
    wrong = []
    numbers = Counter[int]()
    completions = [completion for rank in ranks for completion in rank.completions]
    for given in sorted(completions, key=lambda completion: completion.round):
        prompt = tuple(given.prompt)
        words = {token for token in prompt if token >= FIRST_TRACED}
        # A prompt that was cut may be left with none of its own words.
        likeness = [(len(words & {*each}), each == prompt) for each in prompts]
        example = likeness.index(max(likeness))
        numbers[example] += 1
        name = completion_name(example, numbers[example])
        if prompt != prompts[example]:
            wrong.append(
                f"For {name}, generation is given {given.prompt}, and not {[*prompts[example]]}."
            )
        elif not given.ends_unpadded:
            wrong.append(f"For {name}, generation is given a prompt that is padded on the right.")
        elif not given.is_continued:
            wrong.append(f"After its tool call, {name} goes on from other tokens than it had.")
        tokens = tuple(given.tokens[:limit])
        sample = Sample(name=name, prompt=prompt, tokens=tokens, sampled=(*given.sampled[:limit],))
        generated.append((sample, example, given.round))
    return generated, tuple(wrong)
