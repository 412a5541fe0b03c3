"""Packing, collation, packed metadata, label shifting and loss weights, on one rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from seqcheck import reference
from seqcheck.core import options as shared
from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.reference.arguments import Batch
from seqcheck.targets.collator_calls import observe_call, pad_id
from seqcheck.targets.driver import versions
from seqcheck.targets.reference import loss_weights
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

ARROW = ("arrow", "arrow_slice", "arrow_chunks", "arrow_fixed_size")
FORMS = ("rows", "rows", "rows", "columns", *(ARROW if find_spec("pyarrow") else ()))
PACKINGS = ("best_fit", "wrapped")
BEST_FIT = {"packing": ("best_fit",)}
PACKED_SEQ_PARAMS = [
    name.format(role)
    for role in ("q", "kv")
    for name in ("cu_seqlens_{}", "cu_seqlens_{}_padded", "max_seqlen_{}")
]


@dataclass(frozen=True, kw_only=True)
class CollationOptions(Options):
    max_length: int | None = like(shared.max_length())
    # Only best-fit with no window, in padded rows, can be judged for efficiency.
    packing: str | None = option(None, *PACKINGS, "best_fit")
    overflow: Literal["cut", "split", "drop"] = option("cut", "split", "drop", needs=BEST_FIT)
    window: int | None = option(None, None, None, 1, 2, 3, size=True, needs={"packing": PACKINGS})
    empty_documents: bool = option(False, True, needs=BEST_FIT)
    limit_only_packing: bool = option(False, True, needs={"packing": PACKINGS})
    truncation_mode: Literal["keep_start", "keep_end"] = like(shared.TRUNCATION_MODE)
    pad_to_multiple_of: int | None = like(shared.pad_to_multiple_of())
    padding_side: Literal["right", "left"] = option("right", "left")
    padding_free: bool = option(False, True)
    pad_documents_to_multiple_of: int | None = option(
        None, 2, 4, size=True, needs={"padding_free": (True,)}
    )
    targets: str | None = option("labels", "completion_mask", "assistant_masks", None)
    form: str = option(*FORMS)
    return_tensors: str = option("np", "np", "np", "pt")
    packed_seq_params: bool = option(False, True)
    shift_labels: bool = option(False, True)
    weights: str | None = like(loss_weights.LOSS)
    # The reference copies long spans with other code than short ones.
    least_tokens: int = option(0, 0, 0, 0, 0, 1200)
    ends_with_eos: bool = option(False, True)
    pad_token_id: int | str = like(shared.PAD_TOKEN_ID)
    container: str = like(shared.CONTAINER)
    extra_key: bool = like(shared.EXTRA_KEY)
    reused: bool = like(shared.REUSED)

    def changed(self, *names: str) -> dict[str, Any]:
        """Return those of the named options that are not at their default.

        The others are not passed, so that the reference's own defaults are checked too.
        """
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(type(self), n)}


class Collation:
    spec = TargetSpec(
        options=CollationOptions.offered(),
        observes=Observes.BATCHES | Observes.GRADIENTS,
        inputs=Inputs(
            kinds=("sft", "sft", "preference", "unpaired"), min_tokens_options=("least_tokens",)
        ),
        max_examples=400,
        versions=versions("numpy"),
    )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        options = CollationOptions.of(self.spec.values(case))
        if case.kind != "sft":
            options = replace(options, packing=None, pad_documents_to_multiple_of=None)
        if per_document := options.pad_documents_to_multiple_of:
            multiple = math.lcm(options.pad_to_multiple_of or 1, per_document)
            options = replace(options, pad_to_multiple_of=multiple)
        packing = options.packing if options.max_length else None
        pad = pad_id(case.options, EOS)
        policy = Policy(
            max_length=options.max_length,
            truncation_mode="keep_start" if packing else options.truncation_mode,
            overflow=options.overflow if packing else "cut",
            pad_to_multiple_of=options.pad_to_multiple_of,
            padding_side=options.padding_side,
            packs=packing == "best_fit" and not options.window,
            cross_documents=packing == "wrapped",
            drops_unsupervised=True,
        ).declaring(case.declared)
        encoding = Encoding(
            eos_token_id=EOS if options.ends_with_eos else None,
            supervise="all" if case.kind == "sft" and not options.targets else "completions",
            pad_ids=(pad,),
        )
        options = replace(
            options, packing=packing, pad_token_id=pad, pad_to_multiple_of=policy.pad_to_multiple_of
        )
        seen = Observation(policy=policy, encoding=encoding)

        def collate(rows: list[Row]) -> Batch:
            batch = _collate(case.kind, _in_form(rows, options.form), options)
            if options.weights:
                seen.steps.append(loss_weights.step(batch, options.weights))
            return batch

        def rows_of(case: Case) -> list[Row]:
            """Return the rows, less those that truncation would leave with no label.

            A sound pipeline filters those out.
            """
            source = Source(case, encoding, policy)
            useless = {s.example for s in source.sequences if s.droppable and s.kept}
            rows = token_rows(source, options.targets)
            return [row for index, row in enumerate(rows) if index not in useless]

        return observe_call(seen, case, lambda: collate, rows_of)


def _collate(kind: str, rows: Any, options: CollationOptions) -> Batch:
    given = options.changed("pad_token_id", "max_length", "truncation_mode", "padding_side")
    given |= options.changed("pad_to_multiple_of", "return_tensors")
    if options.packing:
        how = options.changed("max_length", "overflow", "window")
        how |= {"strategy": "wrapped"} if options.packing == "wrapped" else {}
        rows = reference.pack(rows, **how)
        if options.limit_only_packing:
            del given["max_length"]
        if options.empty_documents and isinstance(rows, list):
            # Other packers keep a row with no tokens, as a length of 0.
            rows = [row | {"seq_lengths": [0, *row["seq_lengths"], 0]} for row in rows]
    if kind == "sft":
        given |= options.changed("padding_free", "pad_documents_to_multiple_of")
    functions: dict[str, Callable[..., Batch]] = {
        "sft": reference.collate_sft,
        "preference": reference.collate_preference,
        "unpaired": reference.collate_unpaired,
    }
    batch = functions[kind](rows, **given)
    batch = {key: batch[key] for key in _promised_keys(kind, batch, options)}
    if options.packed_seq_params and "cu_seqlens" in batch:
        batch = _with_packed_seq_params(batch)
    if options.shift_labels:
        batch = reference.shift_labels(batch)
    if options.return_tensors == "pt":
        batch = {k: v if isinstance(v, int) else v.to("cpu") for k, v in batch.items()}
    return batch


def _promised_keys(kind: str, batch: Batch, options: CollationOptions) -> list[str]:
    """Return the keys that the batch must have, and any others that an SFT batch does have.

    The rules allow a field to be absent, so a missing one is caught only by reading these keys.
    """
    if kind != "sft":
        label = ["label"] if kind == "unpaired" else []
        return ["input_ids", "attention_mask", "completion_mask", *label]
    packed = options.padding_free or (options.packing == "best_fit" and len(batch["labels"]))
    layout = ["cu_seqlens", "max_seqlen"] if packed else []
    layout += ["cu_seqlens_padded"] if options.pad_documents_to_multiple_of else []
    return ["input_ids", "labels", "position_ids", *layout, *batch]


def _with_packed_seq_params(batch: Batch) -> Batch:
    """Return the batch with its boundaries as Megatron's attention and Mamba layers get them."""
    rows, width = batch["input_ids"].shape
    params = reference.packed_seq_params(batch, total_tokens=rows * width)
    return (
        {key: batch[key] for key in ("input_ids", "labels", "position_ids")}
        | {key: params[key] for key in PACKED_SEQ_PARAMS if params[key] is not None}
        | {"seq_idx": params["seq_idx"].reshape(rows, params["total_tokens"] // (rows or 1))}
    )


def _in_form(rows: list[Row], form: str) -> Any:
    """Return the rows in one of the `FORMS` that the reference takes: rows, columns or Arrow."""
    if form == "rows" or not rows:
        return rows
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    if form == "columns":
        return columns
    import pyarrow as pa

    arrays = {key: _arrow(cells, form) for key, cells in columns.items()}
    if form == "arrow_slice":
        return pa.RecordBatch.from_pydict(arrays)
    table = pa.table(arrays)
    return pa.concat_tables([table[:1], table[1:]]) if form == "arrow_chunks" else table


def _arrow(cells: list[Any], form: str) -> Any:
    import pyarrow as pa

    if not hasattr(cells[0], "__len__"):
        return pa.array(cells)
    lists = [np.asarray(cell).tolist() for cell in cells]
    if form == "arrow_fixed_size" and lists[0] and len({*map(len, lists)}) == 1:
        return pa.array(lists, pa.list_(pa.int64(), len(lists[0])))
    # A slice shares its parent's values, with whatever lies outside it.
    outside = [[0, None if len(lists) % 2 else 0]] if form == "arrow_slice" else []
    return pa.array(outside + lists, pa.list_(pa.int32()))[len(outside) :]
