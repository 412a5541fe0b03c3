"""TRL's DPOTrainer, on text and on images."""

from dataclasses import replace
from typing import Any

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.targets.driver import BuiltIn, Job, at_least, versions
from seqcheck.targets.hf import TRL_LIBRARIES
from seqcheck.targets.hf.trl_options import DEFAULT_MAX_LENGTH, if_in, pad_multiple
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, IMAGE, word

BETA = 0.1


class Dpo:
    def __init__(self, job: Job, trainer: Any = None) -> None:
        from trl import DPOConfig, DPOTrainer

        from seqcheck.targets.hf.trainer_options import field_names, trainer_spec

        self.trainer = trainer or DPOTrainer
        self.names = names = field_names(DPOConfig)
        rewritten = at_least("trl", "0.29.0")
        vision = ("vision",) * (rewritten and bool(versions("pillow")))
        self.spec = trainer_spec(
            job,
            Option("format", ("text", "conversational", *vision)),
            options.max_length(DEFAULT_MAX_LENGTH),
            replace(options.TRUNCATION_MODE, needs={"format": ("text", "conversational")}),
            None if rewritten else if_in(names, flag("padding_free")),
            pad_multiple(names, job.layout),
            flag("add_bos_token", format=("text", "conversational")) if rewritten else None,
            streams=rewritten,
            inputs=Inputs(kinds=("preference",), adds_eos=True),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from trl import DPOConfig

        from seqcheck.targets.hf import per_document, tiny
        from seqcheck.targets.hf.training import Parts, configured, new_model, train

        values: dict[str, Any] = self.spec.values(case)
        vision = values["format"] == "vision"
        head = "LlavaForConditionalGeneration" if vision else tiny.CAUSAL
        policy = Policy(
            max_length=values["max_length"],
            truncation_mode=values["truncation_mode"],
            pad_to_multiple_of=values.get("pad_to_multiple_of"),
            drops_unsupervised=at_least("trl", "1.9.0"),
            loss="batch_mean",
        )
        encoding = Encoding(
            eos_token_id=EOS,
            adds_eos=True,
            bos=values.get("add_bos_token", False),
            chat=values["format"] == "conversational",
            image=vision,
        )

        def rows(source: Source) -> list[Row]:
            # The vision collator takes its text as it is, so the rows bring their own end token.
            made = text_rows(source, split=True, terminated=vision)
            if vision:
                return [
                    row | {"prompt": word(IMAGE) + row["prompt"], "images": [tiny.image()]}
                    for row in made
                ]
            return made

        def build(parts: Parts) -> Any:
            own = {name: value for name, value in values.items() if name in self.names}
            return self.trainer(
                model=parts.model,
                ref_model=new_model(case, values, head),
                args=configured(DPOConfig, parts, beta=BETA, max_prompt_length=None, **own),
                train_dataset=parts.dataset,
                processing_class=tiny.image_processor(parts.tokenizer)
                if vision
                else parts.tokenizer,
            )

        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        objective = per_document.dpo(new_model(case, values, attention="eager"), BETA)
        train(seen, case, values, rows, build, objective=objective, head=head, collate_only=vision)
        if values.get("padding_free") and "flash" not in values["attn_implementation"]:
            seen.steps = []  # It is documented to need flash attention.
        if not (seen.model_input or vision or at_least("trl", "1.0.0")):
            # These releases cut in the forward pass, which a case too large for the model lacks.
            seen.policy = replace(seen.policy, truncation_mode="any")
        return seen


TARGET = BuiltIn(
    name="trl.dpo",
    summary="DPOTrainer: pairs of text or with images, truncation and loss",
    load=Dpo,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
)
