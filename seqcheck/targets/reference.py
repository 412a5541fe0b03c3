"""Drives every function of seqcheck.reference, so that the rules judge it like any other target.

One rank runs packing and collation. Several run the TP broadcast, the stages' fields and the cuts.
"""

import math
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from seqcheck import reference
from seqcheck.core import options as shared
from seqcheck.core.case import Case
from seqcheck.core.fields import IGNORE, LAST_STAGE_KEYS
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding, Observation, Sharding, Snapshot
from seqcheck.core.options import Option, Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.core.step import Gradient, Step
from seqcheck.reference.arguments import Batch
from seqcheck.stand_ins import device
from seqcheck.targets.collator_calls import observe_call, pad_id
from seqcheck.targets.driver import BuiltIn, Driver, Job, catching_crash, versions
from seqcheck.targets.whole_batches import dealt_rows, megatron_style, repeating, whole_batch
from seqcheck.trace.grid import read
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

ARROW = ("arrow", "arrow_slice", "arrow_chunks", "arrow_fixed_size")
FORMS = ("rows", "rows", "rows", "columns", *(ARROW if find_spec("pyarrow") else ()))
PACKINGS = ("best_fit", "wrapped")
BEST_FIT = {"packing": ("best_fit",)}
PACKED_SEQ_PARAMS = (
    "cu_seqlens_q", "cu_seqlens_q_padded", "max_seqlen_q",
    "cu_seqlens_kv", "cu_seqlens_kv_padded", "max_seqlen_kv",
)  # fmt: skip
KEYS = ("labels", "megatron", "loss_mask", "labels_and_mask", "transformers")
LOSS = Option("weights", (None, "token_mean", "batch_mean"))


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
    weights: str | None = like(LOSS)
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
    """Drives the functions of the reference that need no other rank."""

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
                seen.steps.append(_weights_step(batch, options.weights))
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
    """Pack and collate the rows, and convert the batch, with each function that the options ask."""
    given = options.changed(
        "pad_token_id",
        "max_length",
        "truncation_mode",
        "padding_side",
        "pad_to_multiple_of",
        "return_tensors",
    )
    if options.packing:
        how = options.changed("max_length", "overflow", "window")
        if options.packing == "wrapped":
            how["strategy"] = "wrapped"
        rows = reference.pack(rows, **how)
        if options.limit_only_packing:
            del given["max_length"]
        if options.empty_documents and isinstance(rows, list):
            # Other packers keep a row with no tokens, as a length of 0.
            rows = [row | {"seq_lengths": [0, *row["seq_lengths"], 0]} for row in rows]
    if kind == "sft":
        given |= options.changed("padding_free", "pad_documents_to_multiple_of")
    batch: Batch = getattr(reference, f"collate_{kind}")(rows, **given)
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
    keys = ["input_ids", "labels", "position_ids"]
    if options.padding_free or (options.packing == "best_fit" and len(batch["labels"])):
        keys += ["cu_seqlens", "max_seqlen"]
    if options.pad_documents_to_multiple_of:
        keys.append("cu_seqlens_padded")
    return [*keys, *batch]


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
    """Return one column as an Arrow array: of plain lists, of fixed-size lists, or as a slice."""
    import pyarrow as pa

    if not hasattr(cells[0], "__len__"):
        return pa.array(cells)
    lists = [np.asarray(cell).tolist() for cell in cells]
    if form == "arrow_fixed_size" and lists[0] and len({*map(len, lists)}) == 1:
        return pa.array(lists, pa.list_(pa.int64(), len(lists[0])))
    # A slice shares its parent's values, with whatever lies outside it.
    outside = [[0, None if len(lists) % 2 else 0]] if form == "arrow_slice" else []
    return pa.array(outside + lists, pa.list_(pa.int32()))[len(outside) :]


@dataclass(frozen=True, kw_only=True)
class DistributionOptions(Options):
    packed: bool = option(False, True)
    cut: Literal["zigzag", "per_document", "contiguous"] = option(
        "zigzag", "per_document", "contiguous"
    )
    keys: str = option(*KEYS, "tokens")
    mask: str | None = option(
        None, "dense", "left_padded", needs={"packed": (False,), "cut": ("zigzag", "contiguous")}
    )
    positions: str = option("given", "absent", "one_row", "from_two")
    local_cp_size: int | None = option(None)
    virtual_stages: int = option(1, 2)
    mtp_stage: int | None = option(None)
    lists: bool = option(False, True)
    unshard: bool = option(False, True)
    stale_batches: bool = option(False, True)
    activations_axis: int | None = option(None, 0, 1)
    weights: str | None = like(LOSS)


class Distribution:
    """Drives the functions of the reference that hand a batch out to ranks."""

    def __init__(self, layout: Layout) -> None:
        self.tp_group: Any = None
        ranks = layout.dp * layout.cp
        sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
        self.spec = TargetSpec(
            options=DistributionOptions.offered(
                cut=layout.cp > 1 or ("contiguous", "zigzag"),
                # A last stage has no tokens, so only a loss mask shows that its labels are shifted.
                keys=layout.pp == 1 or KEYS,
                local_cp_size=(None, *sizes) if layout.cp > 1 else (None,),
                virtual_stages=layout.pp > 1 or (1,),
                mtp_stage=(None, *range(1, layout.pp)),
                stale_batches=layout.tp > 1 or (False,),
                activations_axis=layout.tp > 1 or (None,),
            ),
            observes=Observes.BATCHES | Observes.RANKS | Observes.GRADIENTS,
            max_examples=60,
            inputs=Inputs(empty_rows=False),
            process=RunsIn.RANKS,
            versions=versions("numpy", "torch"),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        layout = case.layout
        here = layout.coordinates(rank)
        options = DistributionOptions.of(self.spec.values(case))
        cp_size = options.local_cp_size or layout.cp
        replica = _replica(layout, rank, cp_size)
        replicas = layout.dp * layout.cp // cp_size
        stages = range(here.pp, layout.pp * options.virtual_stages, layout.pp)
        ends = {"first": 0, "last": stages.stop - 1, "mtp": options.mtp_stage}
        roles = tuple(
            frozenset(name for name, at in ends.items() if at == stage) for stage in stages
        )
        seen = Observation(
            policy=repeating(
                Policy(first_position=2 if options.positions == "from_two" else 0), replicas
            ),
            sharding=Sharding(cut=options.cut, group=replica, roles=roles),
        )
        with catching_crash(seen):
            whole = None
            if here.tp == 0:
                # Pad no more than the cut needs, to catch a cut that demands more.
                halves = cp_size > 1 and options.cut != "contiguous"
                multiple = (2 if halves else 1) * cp_size * layout.sp
                if options.activations_axis is not None:
                    multiple *= layout.tp
                whole = _load(dealt_rows(case, replica, replicas), multiple, options)
                seen.collated.append(Snapshot.of(whole))
                if options.weights:
                    seen.steps.append(_weights_step(whole, options.weights))
                # A loss mask needs the tokens beside it, which the last stage will not hold.
                if layout.pp > 1 and "loss_mask" in whole:
                    whole = reference.shift_labels(whole)
            for chunk, role in enumerate(roles):
                # Pass only what differs from the reference's defaults, to check those as well.
                stage: dict[str, Any] = {"mtp": True} if "mtp" in role else {}
                if len(roles) > 1:
                    stage |= {"virtual_stage": chunk, "virtual_stages": len(roles)}
                batch = whole and reference.stage_fields(whole, layout, rank, **stage)
                if here.tp and options.stale_batches:
                    batch = {"attention_mask": np.zeros((1, 1), np.int64)}
                if layout.tp > 1:
                    batch = self._broadcast(batch, layout)
                seen.model_input.append(Snapshot.of(_cut(batch or {}, layout, rank, options)))
        return seen

    def _broadcast(self, batch: Batch | None, layout: Layout) -> Batch:
        """Return the batch of the TP group's first rank, on the CPU."""
        import torch.distributed as dist

        if self.tp_group is None and layout.world_size > layout.tp:
            groups = [layout.group(first, "tp") for first in range(0, layout.world_size, layout.tp)]
            self.tp_group, _ = dist.new_subgroups_by_enumeration(groups)
        place = {"device": "cuda"} if device.sees_gpu() else {}
        # Megatron's batches hold None for what a stage lacks.
        fields = reference.broadcast_batch(
            None if batch is None else batch | {"other": None}, self.tp_group, **place
        )
        return {k: v if isinstance(v, int) else v.cpu() for k, v in fields.items() if v is not None}


def _replica(layout: Layout, rank: int, cp_size: int) -> int:
    """Return which batch a rank works on, when `cp_size` of the DP and CP ranks share each."""
    here = layout.coordinates(rank)
    return (here.dp * layout.cp + here.cp) // cp_size


def _load(rows: list[Row], multiple: int, options: DistributionOptions) -> Batch:
    """Return the whole batch of these rows, with the keys, positions and mask of the options."""
    per_document = options.cut == "per_document"
    packed = options.packed or per_document
    left = options.mask == "left_padded"
    if left:
        batch = reference.collate_sft(rows, padding_side="left", pad_to_multiple_of=multiple)
    else:
        pad_documents = per_document or options.keys == "megatron"
        batch = whole_batch(rows, multiple, packed=packed, pad_documents=pad_documents)
    count, width = batch["input_ids"].shape
    if not left:
        batch = _with_keys(batch, options.keys)
    if options.positions == "absent":
        del batch["position_ids"]
    elif options.positions == "from_two":
        batch["position_ids"] += 2
    elif options.positions == "one_row" and not (packed or left):
        batch["position_ids"] = np.arange(width)[None]
    if options.mask == "dense" and width <= 4096:
        batch["attention_mask"] = np.tile(~np.tri(width, dtype=bool), (count, 1, 1, 1))
    if options.local_cp_size:
        batch["local_cp_size"] = np.array([options.local_cp_size], np.int32)
        if packed:
            batch["local_cp_size"] = reference.packed_seq_params(batch)["local_cp_size"]
    return batch


def _with_keys(batch: Batch, keys: str) -> Batch:
    """Return the same batch, with the field names and conventions of another library."""
    if keys == "megatron":
        return megatron_style(batch)
    if keys == "tokens":
        batch = reference.shift_labels(batch)
        batch["tokens"] = batch.pop("input_ids")
        batch["labels"] = batch.pop("shift_labels")
    elif keys == "loss_mask":
        batch["loss_mask"] = batch.pop("labels") != IGNORE
    elif keys == "labels_and_mask":
        batch["loss_mask"] = np.ones_like(batch["labels"])
    elif keys == "transformers" and "cu_seqlens" in batch and "cu_seqlens_padded" not in batch:
        offsets = batch.pop("cu_seqlens")
        longest = batch.pop("max_seqlen")
        batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        batch |= {"max_length_q": longest, "max_length_k": longest}
        batch["seq_idx"] = reference.seq_idx(offsets, batch["input_ids"].size)
    return batch


def _cut(batch: Batch, layout: Layout, rank: int, options: DistributionOptions) -> Batch:
    """Return this rank's shard. `unshard` and `gather_activations` are checked by a round trip."""
    cut = {} if options.cut == "zigzag" else {"cut": options.cut}
    if options.lists:
        batch = {key: np.asarray(value).tolist() for key, value in batch.items()}
    if options.unshard:
        cp_size = options.local_cp_size or layout.cp
        shards = {
            peer: reference.shard(batch, layout, peer, **cut)
            for peer in layout.group(rank, "dp", "cp", "sp")
            if _replica(layout, peer, cp_size) == _replica(layout, rank, cp_size)
        }
        batch = reference.unshard(shards, layout, **cut)
    shard = reference.shard(batch, layout, rank, **cut)
    if options.activations_axis is not None:
        for key in shard.keys() & {"input_ids", "tokens"}:
            # Megatron's activations have the sequence first.
            axes, axis = ((0, 1), {"axis": 1}) if options.activations_axis else ((1, 0), {})
            activations = np.transpose(np.asarray(shard[key]), axes)
            pieces = [
                reference.split_activations(activations, layout, peer, **axis)
                for peer in layout.group(rank, "tp")
            ]
            shard[key] = np.transpose(reference.gather_activations(pieces, **axis), axes)
    return shard


def _weights_step(batch: Batch, loss: str) -> Step:
    """Return the reference's loss weights as an optimizer step, for gradient-matches to judge.

    Its two micro-batches are the batch's first row and its other rows. The model's loss at each
    position is a parameter of its own, so the gradient is the weights.
    """
    keys = batch.keys() & {"input_ids", "tokens", *LAST_STAGE_KEYS}
    parts = [{key: batch[key][rows] for key in keys} for rows in (slice(1), slice(1, None))]
    trained = [read(Snapshot.of(part), Policy())[0].predicts != IGNORE for part in parts]
    if loss == "batch_mean":
        found = reference.loss_weights(parts, loss="batch_mean")
        due = [part / (2 * np.sum(part) or 1) for part in trained]
    else:
        found = reference.loss_weights(parts)
        due = [part / (sum(map(np.sum, trained)) or 1) for part in trained]
    gradient = np.concatenate(found, axis=None)
    expected = np.concatenate(due, axis=None)
    error = float(np.linalg.norm(gradient - expected) / (np.linalg.norm(expected) or 1))
    return Step(
        gradient=Gradient(
            loss=float(gradient.sum()),
            expected_loss=float(expected.sum()),
            error=error,
            unexplained=error,
        )
    )


def load(job: Job) -> Driver:
    return Collation() if job.layout.world_size == 1 else Distribution(job.layout)


TARGET = BuiltIn(
    name="reference",
    summary="seqcheck's own collation, packing and sharding",
    load=load,
    layouts=(
        Layout(),
        Layout(sp=2),
        Layout(tp=2),
        Layout(pp=2, cp=3),
        Layout(tp=2, pp=3),
        Layout(dp=2, cp=2, sp=2),
    ),
    axes=("dp", "tp", "pp", "cp", "sp"),
)
