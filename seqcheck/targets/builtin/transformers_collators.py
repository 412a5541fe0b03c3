"""transformers' collators for causal language models."""

import inspect
from dataclasses import replace
from typing import Any

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import TargetSpec
from seqcheck.targets.calls import CALL_OPTIONS, Collate, observe_call, pad_id
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.hf import tiny
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

PADDED = {"collator": ("seq2seq", "language_modeling")}
FLAT = {"collator": ("flattening",)}


class Collators:
    def __init__(self, job: Job) -> None:
        from transformers import DataCollatorWithFlattening

        tiny.tokenizer()
        flattening = (
            Option("return_flash_attn_kwargs", (False, True), needs=FLAT),
            Option("return_seq_idx", (False, True), needs=FLAT),
            Option("position_ids_start", (0, 2), needs=FLAT),
        )
        offered = inspect.signature(DataCollatorWithFlattening.__init__).parameters
        self.flattening = [option for option in flattening if option.name in offered]
        self.spec = TargetSpec(
            options=(
                Option("collator", ("seq2seq", "language_modeling", "flattening")),
                Option("padding_side", ("right", "left"), needs=PADDED),
                replace(options.pad_to_multiple_of(), needs=PADDED),
                Option("max_length", (None, 12, 16), size=True, needs={"collator": ("seq2seq",)}),
                flag("without_labels", collator=("flattening",)),
                *self.flattening,
                Option("return_tensors", ("pt", "np")),
                # The language-modelling collator is documented to mask whatever has the pad id.
                replace(options.PAD_TOKEN_ID, needs={"collator": ("seq2seq",)}),
                *CALL_OPTIONS,
            ),
            versions=versions("transformers", "torch", "numpy"),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        import transformers

        values: dict[str, Any] = self.spec.values(case)
        name, pad, multiple = values["collator"], pad_id(values, EOS), values["pad_to_multiple_of"]
        labelled = name != "language_modeling" and not values["without_labels"]
        encoding = Encoding(
            eos_token_id=EOS, supervise="completions" if labelled else "all", pad_ids=(pad,)
        )
        policy = Policy(
            pad_to_multiple_of=multiple,
            padding_side=values["padding_side"],
            first_position=values.get("position_ids_start", 0),
        )

        def build() -> Collate:
            collate: Collate
            shared = {"return_tensors": values["return_tensors"]}
            if name == "flattening":
                own = {option.name: values[option.name] for option in self.flattening}
                collate = transformers.DataCollatorWithFlattening(**own, **shared)
                return collate
            words = tiny.tokenizer(pad_token_id=pad, padding_side=values["padding_side"])
            if name == "language_modeling":
                collate = transformers.DataCollatorForLanguageModeling(
                    words, mlm=False, pad_to_multiple_of=multiple, **shared
                )
                return collate
            # It pads to max_length and never truncates, so longer rows are not valid input.
            width = values["max_length"]
            if width and all(row.length <= width for row in case.examples):
                shared |= {"padding": "max_length", "max_length": width}
            collate = transformers.DataCollatorForSeq2Seq(
                words, pad_to_multiple_of=multiple, **shared
            )
            return collate

        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        return observe_call(
            seen,
            case,
            build,
            lambda case: token_rows(Source(case, encoding, policy), "labels" if labelled else None),
        )


TARGET = BuiltIn(
    name="transformers.collators",
    summary="the Seq2Seq, language-modelling and flattening collators",
    load=Collators,
    libraries=("transformers",),
)
