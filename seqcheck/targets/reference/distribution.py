"""The TP broadcast, the stages' fields and the cuts, on real ranks."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from seqcheck import reference
from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Observation, Sharding, Snapshot
from seqcheck.core.options import Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.reference.arguments import IGNORE, Batch
from seqcheck.stand_ins import device
from seqcheck.targets.driver import catching_crash, versions
from seqcheck.targets.reference import loss_weights
from seqcheck.targets.whole_batches import dealt_rows, megatron_style, repeating, whole_batch
from seqcheck.trace.rows import Row

KEYS = ("labels", "megatron", "loss_mask", "labels_and_mask", "transformers")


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
    weights: str | None = like(loss_weights.LOSS)


class Distribution:
    def __init__(self, layout: Layout) -> None:
        self.tp_group: Any = None
        sizes = [n for n in range(1, layout.dp * layout.cp + 1) if layout.dp * layout.cp % n == 0]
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
        here = case.layout.coordinates(rank)
        options = DistributionOptions.of(self.spec.values(case))
        cp_size = options.local_cp_size or layout.cp
        replica = _replica(layout, rank, cp_size)
        replicas = layout.dp * layout.cp // cp_size
        chunks = range(options.virtual_stages)
        stages = [chunk * layout.pp + here.pp for chunk in chunks]
        ends = {"first": 0, "last": layout.pp * len(chunks) - 1, "mtp": options.mtp_stage}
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
                multiple *= 1 if options.activations_axis is None else layout.tp
                whole = _load(dealt_rows(case, replica, replicas), multiple, options)
                seen.collated.append(Snapshot.of(whole))
                if options.weights:
                    seen.steps.append(loss_weights.step(whole, options.weights))
                # A loss mask needs the tokens beside it, which the last stage will not hold.
                if layout.pp > 1 and "loss_mask" in whole:
                    whole = reference.shift_labels(whole)
            for chunk, role in zip(chunks, roles, strict=True):
                # Pass only what differs from the reference's defaults, so that those are checked
                # too.
                stage: dict[str, Any] = {"mtp": True} if "mtp" in role else {}
                if len(chunks) > 1:
                    stage |= {"virtual_stage": chunk, "virtual_stages": len(chunks)}
                batch = whole and reference.stage_fields(whole, layout, rank, **stage)
                if here.tp and options.stale_batches:
                    batch = {"attention_mask": np.zeros((1, 1), np.int64)}
                batch = self._broadcast(batch, layout, rank) if layout.tp > 1 else batch
                seen.model_input.append(Snapshot.of(_cut(batch or {}, layout, rank, options)))
        return seen

    def _broadcast(self, batch: Batch | None, layout: Layout, rank: int) -> Batch:
        import torch.distributed as dist

        if self.tp_group is None and layout.world_size > layout.tp:
            groups = [layout.group(first, "tp") for first in range(0, layout.world_size, layout.tp)]
            self.tp_group, _ = dist.new_subgroups_by_enumeration(groups)
        place = {"device": "cuda"} if device.as_on_gpu() else {}
        # Megatron's batches hold None for what a stage lacks.
        fields = reference.broadcast_batch(
            None if batch is None else batch | {"other": None}, self.tp_group, **place
        )
        return {k: v if isinstance(v, int) else v.cpu() for k, v in fields.items() if v is not None}


def _replica(layout: Layout, rank: int, cp_size: int) -> int:
    here = layout.coordinates(rank)
    return (here.dp * layout.cp + here.cp) // cp_size


def _load(rows: list[Row], multiple: int, options: DistributionOptions) -> Batch:
    per_document = options.cut == "per_document"
    packed = options.packed or per_document
    left = options.mask == "left_padded"
    if left:
        batch = reference.collate_sft(rows, padding_side="left", pad_to_multiple_of=multiple)
    else:
        pad_documents = per_document or options.keys == "megatron"
        batch = whole_batch(rows, multiple, packed=packed, pad_documents=pad_documents)
    count, width = batch["input_ids"].shape
    batch = batch if left else _with_keys(batch, options.keys)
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
