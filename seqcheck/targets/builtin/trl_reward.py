"""TRL's RewardTrainer."""

from typing import Any

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.fields import split_side
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.hf import TRL_LIBRARIES
from seqcheck.targets.hf.trl_options import DEFAULT_MAX_LENGTH, pad_multiple
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS


class Reward:
    def __init__(self, job: Job) -> None:
        from trl import RewardConfig, RewardTrainer  # noqa: F401

        from seqcheck.targets.hf.trainer_options import field_names, trainer_spec

        self.names = field_names(RewardConfig)
        self.rewritten = at_least("trl", "0.24.0")
        self.spec = trainer_spec(
            job,
            Option("format", ("text", "conversational")),
            options.max_length(DEFAULT_MAX_LENGTH, optional=self.rewritten),
            pad_multiple(self.names, job.layout),
            flag("implicit_prompt") if self.rewritten else None,
            flag("add_bos_token"),
            streams=self.rewritten,
            inputs=Inputs(kinds=("preference",), adds_eos=True),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from trl import RewardConfig, RewardTrainer

        from seqcheck.targets.hf.training import Parts, configured, train

        values: dict[str, Any] = self.spec.values(case)
        chat = values["format"] == "conversational"
        policy = Policy(
            max_length=values["max_length"],
            overflow="drop",
            pad_to_multiple_of=values.get("pad_to_multiple_of"),
        )
        encoding = Encoding(eos_token_id=EOS, adds_eos=True, bos=values["add_bos_token"], chat=chat)

        def rows(source: Source) -> list[Row]:
            # Before 0.24.0 it is documented to take whole texts, and adds nothing to them.
            made = text_rows(source, split=True, terminated=not self.rewritten)
            if values.get("implicit_prompt", True):
                return [
                    {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
                    for row in made
                ]
            return made

        def build(parts: Parts) -> Any:
            own = {name: value for name, value in values.items() if name in self.names}
            parts.model.config.pad_token_id = parts.tokenizer.pad_token_id
            config = configured(RewardConfig, parts, **own)
            return RewardTrainer(
                model=parts.model,
                args=config,
                train_dataset=parts.dataset,
                processing_class=parts.tokenizer,
            )

        def snapshot(batch: Any) -> Snapshot:
            return Snapshot.of({"".join(split_side(key)): value for key, value in batch.items()})

        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        # Before 0.24.0 each side has its own forward pass, so pairs are whole only as collated.
        return train(
            seen,
            case,
            values,
            rows,
            build,
            head="LlamaForSequenceClassification",
            collate_only=not self.rewritten,
            snapshot=snapshot,
        )


TARGET = BuiltIn(
    name="trl.reward",
    summary="RewardTrainer: pairs, and the filter on their length",
    load=Reward,
    libraries=TRL_LIBRARIES,
)
