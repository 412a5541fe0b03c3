"""Packing, collation, packed metadata, label shifting and loss weights, on one rank."""

from collections.abc import Callable
from typing import Any

import numpy as np

from seqcheck import reference
from seqcheck.core import options
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.reference.arguments import Batch
from seqcheck.targets.calls import CALL_OPTIONS, observe_call, pad_id
from seqcheck.targets.driver import versions
from seqcheck.targets.reference import loss_weights
from seqcheck.targets.reference.row_containers import FORMS, in_form
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

PACKINGS = ("best_fit", "wrapped")
PACKED_SEQ_PARAMS = [
    name.format(role)
    for role in ("q", "kv")
    for name in ("cu_seqlens_{}", "cu_seqlens_{}_padded", "max_seqlen_{}")
]


class Collation:
    spec = TargetSpec(
        options=(
            options.max_length(),
            # Only best-fit with no window, in padded rows, can be judged for efficiency.
            Option("packing", (None, *PACKINGS, "best_fit")),
            Option("overflow", ("cut", "split", "drop"), needs={"packing": ("best_fit",)}),
            Option("window", (None, None, None, 1, 2, 3), size=True, needs={"packing": PACKINGS}),
            flag("empty_documents", packing=("best_fit",)),
            flag("limit_only_packing", packing=PACKINGS),
            options.TRUNCATION_MODE,
            options.pad_to_multiple_of(),
            Option("padding_side", ("right", "left")),
            flag("padding_free"),
            Option(
                "pad_documents_to_multiple_of",
                (None, 2, 4),
                size=True,
                needs={"padding_free": (True,)},
            ),
            Option("targets", ("labels", "completion_mask", "assistant_masks", None)),
            Option("form", FORMS),
            Option("return_tensors", ("np", "np", "np", "pt")),
            flag("packed_seq_params"),
            flag("shift_labels"),
            loss_weights.LOSS,
            # Long spans are copied by other code than short ones.
            Option("least_tokens", (0, 0, 0, 0, 0, 1200)),
            flag("ends_with_eos"),
            options.PAD_TOKEN_ID,
            *CALL_OPTIONS,
        ),
        observes=Observes.BATCHES | Observes.GRADIENTS,
        inputs=Inputs(
            kinds=("sft", "sft", "preference", "unpaired"), min_tokens_options=("least_tokens",)
        ),
        max_examples=400,
        versions=versions("numpy"),
    )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values: dict[str, Any] = self.spec.values(case)
        if case.kind != "sft":
            values |= {"packing": None, "pad_documents_to_multiple_of": None}
        if not values["max_length"]:
            values["packing"] = None
        if per_document := values["pad_documents_to_multiple_of"]:
            multiple = int(np.lcm(values["pad_to_multiple_of"] or 1, per_document))
            values["pad_to_multiple_of"] = multiple
        packing, pad = values["packing"], pad_id(values, EOS)
        policy = Policy(
            max_length=values["max_length"],
            truncation_mode="keep_start" if packing else values["truncation_mode"],
            overflow=values["overflow"] if packing else "cut",
            pad_to_multiple_of=values["pad_to_multiple_of"],
            padding_side=values["padding_side"],
            packs=packing == "best_fit" and not values["window"],
            cross_documents=packing == "wrapped",
            drops_unsupervised=True,
        ).declaring(case.declared)
        encoding = Encoding(
            eos_token_id=EOS if values["ends_with_eos"] else None,
            supervise="all" if case.kind == "sft" and not values["targets"] else "completions",
            pad_ids=(pad,),
        )
        values |= {"pad_token_id": pad, "pad_to_multiple_of": policy.pad_to_multiple_of}
        seen = Observation(policy=policy, encoding=encoding)

        def collate(rows: list[Row]) -> Batch:
            batch = self._collate(case.kind, in_form(rows, values["form"]), values)
            if values["weights"]:
                seen.steps.append(loss_weights.step(batch, values["weights"]))
            return batch

        def rows_of(case: Case) -> list[Row]:
            """A sound pipeline filters out the rows that truncation would leave with no target."""
            source = Source(case, encoding, policy)
            useless = {s.example for s in source.sequences if s.droppable and s.kept}
            rows = token_rows(source, values["targets"])
            return [row for index, row in enumerate(rows) if index not in useless]

        return observe_call(seen, case, lambda: collate, rows_of)

    def _collate(self, kind: str, rows: Any, values: dict[str, Any]) -> Batch:
        def changed(*names: str) -> dict[str, Any]:
            """The rest is left to the function's own defaults, which are thus judged too."""
            defaults = {option.name: option.default for option in self.spec.options}
            return {name: values[name] for name in names if values[name] != defaults[name]}

        given = changed("pad_token_id", "max_length", "truncation_mode", "padding_side")
        given |= changed("pad_to_multiple_of", "return_tensors")
        if values["packing"]:
            how = changed("max_length", "overflow", "window")
            how |= {"strategy": "wrapped"} if values["packing"] == "wrapped" else {}
            rows = reference.pack(rows, **how)
            if values["limit_only_packing"]:
                del given["max_length"]
            if values["empty_documents"] and isinstance(rows, list):
                # Other packers keep a row with no tokens, as a length of 0.
                rows = [row | {"seq_lengths": [0, *row["seq_lengths"], 0]} for row in rows]
        if kind == "sft":
            given |= changed("padding_free", "pad_documents_to_multiple_of")
        functions: dict[str, Callable[..., Batch]] = {
            "sft": reference.collate_sft,
            "preference": reference.collate_preference,
            "unpaired": reference.collate_unpaired,
        }
        batch = functions[kind](rows, **given)
        batch = {key: batch[key] for key in _read_by_a_model(kind, batch, values)}
        if values["packed_seq_params"] and "cu_seqlens" in batch:
            batch = _with_packed_seq_params(batch)
        if values["shift_labels"]:
            batch = reference.shift_labels(batch)
        if values["return_tensors"] == "pt":
            batch = {k: v if isinstance(v, int) else v.to("cpu") for k, v in batch.items()}
        return batch


def _read_by_a_model(kind: str, batch: Batch, values: dict[str, Any]) -> list[str]:
    """The rules pass over a field that is absent, and whoever was promised it does not."""
    if kind != "sft":
        return ["input_ids", "attention_mask", "completion_mask", *["label"] * (kind == "unpaired")]
    packed = values["padding_free"] or (values["packing"] == "best_fit" and len(batch["labels"]))
    layout = ["cu_seqlens", "max_seqlen"] if packed else []
    layout += ["cu_seqlens_padded"] * bool(values["pad_documents_to_multiple_of"])
    return ["input_ids", "labels", "position_ids", *layout, *batch]


def _with_packed_seq_params(batch: Batch) -> Batch:
    """The boundaries as Megatron's attention and Mamba layers are given them."""
    rows, width = batch["input_ids"].shape
    params = reference.packed_seq_params(batch, total_tokens=rows * width)
    return (
        {key: batch[key] for key in ("input_ids", "labels", "position_ids")}
        | {key: params[key] for key in PACKED_SEQ_PARAMS if params[key] is not None}
        | {"seq_idx": params["seq_idx"].reshape(rows, params["total_tokens"] // (rows or 1))}
    )
