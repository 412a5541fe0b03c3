"""TRL's SFTTrainer, from raw rows to its gradient."""

from dataclasses import replace
from typing import Any

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.targets import stand_ins
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.hf import TRL_LIBRARIES
from seqcheck.targets.hf.trl_options import (
    DEFAULT_MAX_LENGTH,
    if_in,
    packing_policy,
    packing_strategies,
    pad_multiple,
)
from seqcheck.trace.rows import Row, text_rows, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

TEXT = ("text", "prompt_completion")
CHAT = ("messages", "conversational_prompt_completion")
SPLIT = ("prompt_completion", "conversational_prompt_completion")


class Sft:
    def __init__(self, job: Job, trainer: Any = None) -> None:
        from trl import SFTConfig, SFTTrainer

        from seqcheck.targets.hf.trainer_options import field_names, trainer_spec

        self.trainer = trainer or SFTTrainer
        self.names = names = field_names(SFTConfig)
        self.strategies = packing_strategies()
        # Before 0.23.1 flat batches are documented to need flash attention, and get no
        # position_ids without it.
        self.runs_flat = at_least("trl", "0.23.1")
        formats = [*TEXT, *CHAT, "input_ids"]
        formats += ["completion_mask"] * ("completion_only_loss" in names)
        # No option turns these on, so a release that ignores them gives the user no sign.
        formats += ["labels"]
        self.spec = trainer_spec(
            job,
            Option("format", tuple(formats)),
            options.max_length(DEFAULT_MAX_LENGTH, optional=False),
            flag("packing"),
            Option("packing_strategy", tuple(self.strategies), needs={"packing": (True,)}),
            if_in(names, replace(options.TRUNCATION_MODE, needs={"packing": (False,)})),
            if_in(names, flag("padding_free")),
            pad_multiple(names, job.layout),
            if_in(names, flag("assistant_only_loss", format=("messages",))),
            if_in(
                names,
                Option(
                    "completion_only_loss",
                    (None, None, None, False),
                    open=True,
                    needs={"format": SPLIT},
                ),
            ),
            flag("add_bos_token", format=(*TEXT, *CHAT)),
            flag("ends_with_eos", format=TEXT),
            options.EXTRA_KEY,
            streams=at_least("trl", "0.16.0"),
            max_examples=120,
            inputs=Inputs(adds_eos=True),
            described=() if self.runs_flat else (stand_ins.FLASH_ATTENTION,),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from trl import SFTConfig

        from seqcheck.targets.hf import per_document
        from seqcheck.targets.hf.training import Parts, configured, train

        values: dict[str, Any] = self.spec.values(case)
        form, strategy = values["format"], values["packing_strategy"] if values["packing"] else None
        if values.get("padding_free") and not strategy and "max_length" not in case.options:
            values["max_length"] = None  # Some releases take padding-free batches only so.
        policy = Policy(
            max_length=values["max_length"],
            truncation_mode=values.get("truncation_mode", "keep_start"),
            pad_to_multiple_of=values.get("pad_to_multiple_of"),
            drops_unsupervised=at_least("trl", "1.9.0"),
            **packing_policy(strategy),
        )
        encoding = Encoding(
            eos_token_id=EOS,
            adds_eos=form in (*TEXT, *CHAT),
            bos=values["add_bos_token"],
            chat=form in CHAT,
            supervise=self._supervised(values),
        )

        flat = values.get("padding_free") or strategy not in (None, "wrapped")
        needs_flash = bool(flat) and not self.runs_flat

        def rows(source: Source) -> list[Row]:
            if encoding.adds_eos:
                made = text_rows(source, split=form in SPLIT, terminated=values["ends_with_eos"])
            else:
                made = token_rows(source, None if form == "input_ids" else form)
            return (
                [row | {"example_id": i} for i, row in enumerate(made)]
                if values["extra_key"]
                else made
            )

        def build(parts: Parts) -> Any:
            own = {name: value for name, value in values.items() if name in self.names}
            own["packing_strategy"] = self.strategies[values["packing_strategy"]]
            if form == "completion_mask":
                own["completion_only_loss"] = True
            if "max_length" not in self.names:  # renamed in 0.16.0
                own["max_seq_length"] = values["max_length"]
            if needs_flash:
                stand_ins.claim_flash_attention(parts.model)
            config = configured(SFTConfig, parts, **own)
            return self.trainer(
                model=parts.model,
                args=config,
                train_dataset=parts.dataset,
                processing_class=parts.tokenizer,
            )

        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        return train(
            seen,
            case,
            values,
            rows,
            build,
            objective=per_document.cross_entropy,
            collate_only=needs_flash,
        )

    def _supervised(self, values: dict[str, Any]) -> Any:
        if values["format"] in ("labels", "completion_mask") or values.get("assistant_only_loss"):
            return "completions"
        masks_prompts = values.get("completion_only_loss", False) is not False
        return "last_completion" if values["format"] in SPLIT and masks_prompts else "all"


TARGET = BuiltIn(
    name="trl.sft",
    summary="SFTTrainer: tokenising, packing, collation and loss",
    load=Sft,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp", "tp", "cp", "sp"),
)
