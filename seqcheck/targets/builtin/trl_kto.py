"""TRL's KTOTrainer, on unpaired preferences."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.hf import TRL_LIBRARIES
from seqcheck.targets.hf.trl_options import DEFAULT_MAX_LENGTH, pad_multiple
from seqcheck.trace.rows import text_rows
from seqcheck.trace.vocabulary import EOS


class Kto:
    def __init__(self, job: Job) -> None:
        from seqcheck.targets.hf.trainer_options import field_names, trainer_spec

        experimental = at_least("trl", "0.27.0") and not at_least("trl", "1.8.0")
        module = import_module("trl.experimental.kto" if experimental else "trl")
        self.config, self.trainer = module.KTOConfig, module.KTOTrainer
        self.names = field_names(self.config)
        self.rewritten = at_least("trl", "1.8.0")
        limits = options.max_length(DEFAULT_MAX_LENGTH, optional=False)
        if not self.rewritten:
            # These keep a place for a start and an end token, and half the limit for the prompt.
            limits = replace(limits, choices=(DEFAULT_MAX_LENGTH, 6, 8, 12))
        self.spec = trainer_spec(
            job,
            Option("format", ("text", "conversational")),
            limits,
            pad_multiple(self.names, job.layout),
            options.flag("add_bos_token") if self.rewritten else None,
            streams=False,
            inputs=Inputs(kinds=("unpaired",), adds_eos=True),
        )
        # The KL term pairs each prompt with another row's completion, so it needs two rows.
        batch_size = Option("per_device_train_batch_size", (2, 3, 8))
        self.spec = replace(
            self.spec,
            options=tuple(
                batch_size if o.name == batch_size.name else o for o in self.spec.options
            ),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from seqcheck.targets.hf import tiny
        from seqcheck.targets.hf.training import Parts, configured, train

        values: dict[str, Any] = self.spec.values(case)
        policy = Policy(
            max_length=values["max_length"],
            # Earlier releases share the limit between prompt, completion and special tokens.
            truncation_mode="keep_start" if self.rewritten else "any",
            pad_to_multiple_of=values.get("pad_to_multiple_of"),
            drops_unsupervised=at_least("trl", "1.9.0"),
        )
        encoding = Encoding(
            eos_token_id=EOS,
            adds_eos=True,
            bos=values.get("add_bos_token", True),
            chat=values["format"] == "conversational",
        )

        def build(parts: Parts) -> Any:
            own = {name: value for name, value in values.items() if name in self.names}
            return self.trainer(
                model=parts.model,
                ref_model=tiny.model(attention=values["attn_implementation"]),
                args=configured(
                    self.config, parts, max_prompt_length=values["max_length"] // 2, **own
                ),
                train_dataset=parts.dataset,
                processing_class=parts.tokenizer,
            )

        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        return train(seen, case, values, lambda source: text_rows(source, split=True), build)


TARGET = BuiltIn(
    name="trl.kto",
    summary="KTOTrainer: unpaired rows, their labels and truncation",
    load=Kto,
    libraries=TRL_LIBRARIES,
)
