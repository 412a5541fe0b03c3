"""transformers' collators for causal language models."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import TargetSpec
from seqcheck.targets.collator_calls import (
    call_after_others,
    in_container,
    other_batches,
    pad_id,
    with_extra_key,
)
from seqcheck.targets.config_fields import unknown_settings, with_fields
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.user.parameters import Parameters
from seqcheck.tiny.models import tiny_tokenizer
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

SEQ2SEQ = {"collator": ("seq2seq",)}
PADDED = {"collator": ("seq2seq", "language_modeling")}
FLAT = {"collator": ("flattening",)}
FLATTENING_ARGUMENTS = ("return_flash_attn_kwargs", "return_seq_idx", "position_ids_start")
"""The arguments that are options only in releases whose flattening collator takes them."""
COLLATORS = {
    "seq2seq": "DataCollatorForSeq2Seq",
    "language_modeling": "DataCollatorForLanguageModeling",
    "flattening": "DataCollatorWithFlattening",
}
EXCLUDED = {
    "another option varies it": "tokenizer padding",
    "it is for masked language models or encoder-decoders": """
        model mlm whole_word_mask mlm_probability mask_replace_prob random_replace_prob seed
        tf_experimental_compile
    """,
    "the loss ignores only -100": "label_pad_token_id separator_id",
    "without positions, nothing need mark the documents": "return_position_ids",
}


@dataclass(frozen=True, kw_only=True)
class BuiltInCollatorOptions(Options):
    collator: str = option(*COLLATORS)
    padding_side: Literal["right", "left"] = option("right", "left", needs=PADDED)
    pad_to_multiple_of: int | None = like(options.pad_to_multiple_of(), needs=PADDED)
    max_length: int | None = option(None, 12, 16, size=True, needs=SEQ2SEQ)
    without_labels: bool = option(False, True, needs=FLAT)
    return_flash_attn_kwargs: bool = option(False, True, needs=FLAT)
    return_seq_idx: bool = option(False, True, needs=FLAT)
    position_ids_start: int = option(0, 2, needs=FLAT)
    return_tensors: str = option("pt", "np")
    # The language-modelling collator is documented to mask whatever has the pad id.
    pad_token_id: int | str = like(options.PAD_TOKEN_ID, needs=SEQ2SEQ)
    container: str = like(options.CONTAINER)
    extra_key: bool = like(options.EXTRA_KEY)
    reused: bool = like(options.REUSED)


def run_collator(
    record: Record,
    name: str,
    arguments: dict[str, Any],
    tokenizer: dict[str, Any] | None,
    rows: list[Row],
    container: str,
    others: list[list[Row]],
) -> None:
    """Record the batch of the rows. The collator is called on any `others` before and after."""
    import transformers

    record.is_building = True
    first = [tiny_tokenizer(**tokenizer)] if tokenizer else []
    collate = getattr(transformers, name)(*first, **arguments)
    record.is_building = False

    def fresh() -> list[Row]:
        return in_container(copy.deepcopy(rows), container)

    if others:
        call_after_others(record, collate, fresh, [in_container(o, container) for o in others])
    else:
        record.add_collated(collate(fresh()))


class Collators(RecipeDriver):
    def __init__(self, job: Job) -> None:
        import transformers

        tiny_tokenizer()
        self.parameters = {
            kind: Parameters(getattr(transformers, name)) for kind, name in COLLATORS.items()
        }
        takes = {name: name in self.parameters["flattening"] for name in FLATTENING_ARGUMENTS}
        spec = TargetSpec(
            options=BuiltInCollatorOptions.offered(**takes),
            versions=versions("transformers", "torch", "numpy"),
        )
        names = [name for own in self.parameters.values() for name in own.named]
        self.spec = with_fields(spec, names, BuiltInCollatorOptions, EXCLUDED)

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        values = self.spec.values(case)
        chosen = BuiltInCollatorOptions.of(values)
        pad = pad_id(values, EOS)
        labelled = chosen.collator != "language_modeling" and not chosen.without_labels
        encoding = Encoding(
            eos_token_id=EOS, supervise="completions" if labelled else "all", pad_ids=(pad,)
        )
        policy = Policy(
            pad_to_multiple_of=chosen.pad_to_multiple_of,
            padding_side=chosen.padding_side,
            first_position=chosen.position_ids_start,
        )

        def rows_of(case: Case) -> list[Row]:
            return token_rows(Source(case, encoding, policy), "labels" if labelled else None)

        arguments: dict[str, Any] = {"return_tensors": chosen.return_tensors}
        arguments |= self.parameters[chosen.collator].pick(
            unknown_settings(self.spec, case.options)
        )
        tokenizer = None
        if chosen.collator == "flattening":
            arguments |= {name: values[name] for name in FLATTENING_ARGUMENTS if name in values}
        else:
            tokenizer = {"pad_token_id": pad, "padding_side": chosen.padding_side}
            arguments["pad_to_multiple_of"] = chosen.pad_to_multiple_of
        width = chosen.max_length
        if chosen.collator == "language_modeling":
            arguments["mlm"] = False
        # The Seq2Seq collator pads to max_length and never truncates, so a longer row is invalid.
        elif tokenizer and width and all(row.length <= width for row in case.examples):
            arguments |= {"padding": "max_length", "max_length": width}
        recipe = Recipe.of(
            run_collator,
            name=COLLATORS[chosen.collator],
            arguments=arguments,
            tokenizer=tokenizer,
            rows=with_extra_key(case, rows_of(case)),
            container=chosen.container,
            others=other_batches(case, rows_of) if chosen.reused else [],
        )
        return Observation(policy=policy.declaring(case.declared), encoding=encoding), recipe


TARGET = BuiltIn(
    name="transformers.collators",
    summary="the Seq2Seq, language-modelling and flattening collators",
    load=Collators,
    libraries=("transformers",),
)
