"""TRL's GKDTrainer: where the student is matched to the teacher, and with what weight."""

from dataclasses import dataclass, replace
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import option
from seqcheck.core.rollouts import Rollouts, Sample
from seqcheck.core.spec import Observes
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.rollout_matching import (
    completion_name,
    prompts_of,
    token_names,
    with_cues,
    with_shares,
)
from seqcheck.targets.trl.chat_markup import template_option
from seqcheck.targets.trl.rollout_driver import RolloutDriver, RolloutOptions, samples_of, source_of
from seqcheck.targets.trl.sampling import RankRollouts
from seqcheck.targets.trl.trl_releases import GKD_EXPERIMENTAL, TRL_LIBRARIES
from seqcheck.trace.rows import text_rows
from seqcheck.trace.source import Source


@dataclass(frozen=True, kw_only=True)
class GkdOptions(RolloutOptions):
    lmbda: float = option(0.0, 1.0, 0.5, open=True)
    seq_kd: bool = option(False, True, needs={"lmbda": (0.0,)})
    beta: float = option(0.5, 0.0, 1.0, 0.25, open=True)
    max_new_tokens: int = option(16, 2, 3, size=True)
    cuts_prompts: bool = option(False, True)
    """Set `max_length` to leave the longest answer two tokens of prompt. GKD refuses none."""


class Gkd(RolloutDriver):
    def __init__(self, job: Job, trainer: Any = None) -> None:
        module = "trl.experimental.gkd" if GKD_EXPERIMENTAL.holds else "trl"
        super().__init__(job, module, "GKDTrainer", "GKDConfig", trainer)
        template = template_option(job, {}, {})
        self.spec = self.rollout_spec(GkdOptions, {"template": template}, Observes(0))

    def _prepared(self, case: Case) -> tuple[GkdOptions, Source, int | None]:
        """Return the options, the conversations, and the `max_length` to set, if any."""
        options = GkdOptions.of(self.spec.values(case))
        source = source_of(case, options, chat=True)
        longest = max(len(side.tokens) - side.prompt for side, *_ in source.given)
        return options, source, longest + 2 if options.cuts_prompts else None

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options, source, max_length = self._prepared(case)
        # Releases differ in whether the temperature is in the loss too.
        config = {"temperature": 1.0} | ({"max_length": max_length} if max_length else {})
        rows = text_rows(source, split=False)
        return self.planned_rollouts(source, options, rows, config, limit=options.max_new_tokens)

    def scored(self, case: Case, ranks: list[RankRollouts]) -> Rollouts:
        from seqcheck.targets.trl.scoring import of_distillation, scored_rows

        options, source, max_length = self._prepared(case)
        answers = [tuple(side.tokens[side.prompt :].tolist()) for side, *_ in source.given]
        prompts = [
            prompt[len(answer) - max_length :] if max_length else prompt
            for prompt, answer in zip(prompts_of(source), answers, strict=True)
        ]
        generated, wrong = samples_of(ranks, with_cues(source, prompts), options.max_new_tokens)
        samples = [replace(sample, uses=1) for sample, *_ in generated]
        if options.lmbda < 1 and not options.seq_kd:
            # Ranks repeat records to fill their last batch.
            uses = 1 if options.lmbda == 0 and len(ranks) == 1 else None
            samples += [
                Sample(
                    name=completion_name(index, 0),
                    prompt=prompt,
                    tokens=answer,
                    sampled=(True,) * len(answer),
                    uses=uses,
                )
                for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
            ]
        rows = scored_rows(ranks, of_distillation(options.beta))
        return Rollouts(
            samples=tuple(samples),
            rows=tuple(with_shares(rows, samples, options.max_new_tokens)),
            divisor="token",
            names=token_names(prompts_of(source), samples, options.pad_id, source.encoding.markup),
            wrong_prompts=wrong,
            has_advantages=False,
        )


TARGET = BuiltIn(
    name="trl.gkd",
    summary="GKDTrainer: student and teacher at the same places, on and off policy",
    load=Gkd,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
)
