"""The TP broadcast, the stages' fields and the cuts, on real ranks."""

from typing import Any

import numpy as np

from seqcheck import reference
from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Observation, Sharding, Snapshot
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Process, TargetSpec
from seqcheck.reference.arguments import IGNORE, Batch
from seqcheck.targets import device
from seqcheck.targets.driver import catching_crash, versions
from seqcheck.targets.reference import loss_weights
from seqcheck.targets.whole_batches import dealt_rows, megatron_style, repeating, whole_batch
from seqcheck.trace.rows import Row

KEYS = ("labels", "megatron", "loss_mask", "labels_and_mask", "transformers")


class Distribution:
    def __init__(self, layout: Layout) -> None:
        self.tp_group: Any = None
        cuts = (
            ("zigzag", "per_document", "contiguous") if layout.cp > 1 else ("contiguous", "zigzag")
        )
        sizes = [n for n in range(1, layout.dp * layout.cp + 1) if layout.dp * layout.cp % n == 0]
        padded: dict[str, Any] = {"packed": (False,), "cut": ("zigzag", "contiguous")}
        self.spec = TargetSpec(
            options=(
                flag("packed"),
                Option("cut", cuts),
                # On a last stage, Megatron's labels are known for shifted only by their mask.
                Option("keys", (*KEYS, "tokens") if layout.pp == 1 else KEYS),
                Option("mask", (None, "dense", "left_padded"), needs=padded),
                Option("positions", ("given", "absent", "one_row", "from_two")),
                Option("local_cp_size", (None, *sizes) if layout.cp > 1 else (None,)),
                Option("virtual_stages", (1, 2) if layout.pp > 1 else (1,)),
                Option("mtp_stage", (None, *range(1, layout.pp))),
                flag("lists"),
                flag("unshard"),
                Option("stale_batches", (False, True) if layout.tp > 1 else (False,)),
                Option("activations_axis", (None, 0, 1) if layout.tp > 1 else (None,)),
                loss_weights.LOSS,
            ),
            observes=Observes.BATCHES | Observes.RANKS | Observes.GRADIENTS,
            max_examples=60,
            inputs=Inputs(empty_rows=False),
            process=Process.RANKS,
            versions=versions("numpy", "torch"),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        layout, here = case.layout, case.layout.coordinates(rank)
        values: dict[str, Any] = self.spec.values(case)
        sharers = values["local_cp_size"] or layout.cp
        replica, replicas = _replica(layout, rank, sharers), layout.dp * layout.cp // sharers
        chunks = range(values["virtual_stages"])
        stages = [chunk * layout.pp + here.pp for chunk in chunks]
        ends = {"first": 0, "last": layout.pp * len(chunks) - 1, "mtp": values["mtp_stage"]}
        roles = tuple(
            frozenset(name for name, at in ends.items() if at == stage) for stage in stages
        )
        seen = Observation(
            policy=repeating(
                Policy(first_position=2 * (values["positions"] == "from_two")), replicas
            ),
            sharding=Sharding(cut=values["cut"], group=replica, roles=roles),
        )
        with catching_crash(seen):
            whole = None
            if here.tp == 0:
                # The least that the cut needs, so that one which asks for more is refused.
                halves = sharers > 1 and values["cut"] != "contiguous"
                multiple = (1 + halves) * sharers * layout.sp
                multiple *= 1 if values["activations_axis"] is None else layout.tp
                whole = _load(dealt_rows(case, replica, replicas), multiple, values)
                seen.collated.append(Snapshot.of(whole))
                if values["weights"]:
                    seen.steps.append(loss_weights.step(whole, values["weights"]))
                # A loss mask needs the tokens beside it, which the last stage will not hold.
                if layout.pp > 1 and "loss_mask" in whole:
                    whole = reference.shift_labels(whole)
            for chunk, role in zip(chunks, roles, strict=True):
                # What is not given is left to the function's defaults, which are thus judged too.
                stage: dict[str, Any] = {"mtp": True} if "mtp" in role else {}
                if len(chunks) > 1:
                    stage |= {"virtual_stage": chunk, "virtual_stages": len(chunks)}
                batch = whole and reference.stage_fields(whole, layout, rank, **stage)
                if here.tp and values["stale_batches"]:
                    batch = {"attention_mask": np.zeros((1, 1), np.int64)}
                batch = self._broadcast(batch, layout, rank) if layout.tp > 1 else batch
                seen.model_input.append(Snapshot.of(_cut(batch or {}, layout, rank, values)))
        return seen

    def _broadcast(self, batch: Batch | None, layout: Layout, rank: int) -> Batch:
        import torch.distributed as dist

        if self.tp_group is None and layout.world_size > layout.tp:
            groups = [layout.group(first, "tp") for first in range(0, layout.world_size, layout.tp)]
            self.tp_group, _ = dist.new_subgroups_by_enumeration(groups)
        place = {} if str(device.current()) == "cpu" else {"device": device.current()}
        # Megatron's batches hold None for what a stage lacks.
        fields = reference.broadcast_batch(
            None if batch is None else batch | {"other": None}, self.tp_group, **place
        )
        return {k: v if isinstance(v, int) else v.cpu() for k, v in fields.items() if v is not None}


def _replica(layout: Layout, rank: int, sharers: int) -> int:
    here = layout.coordinates(rank)
    return (here.dp * layout.cp + here.cp) // sharers


def _load(rows: list[Row], multiple: int, values: dict[str, Any]) -> Batch:
    per_document = values["cut"] == "per_document"
    packed, left = values["packed"] or per_document, values["mask"] == "left_padded"
    if left:
        batch = reference.collate_sft(rows, padding_side="left", pad_to_multiple_of=multiple)
    else:
        pad_documents = per_document or values["keys"] == "megatron"
        batch = whole_batch(rows, multiple, packed=packed, pad_documents=pad_documents)
    count, width = batch["input_ids"].shape
    batch = batch if left else _with_keys(batch, values["keys"])
    if values["positions"] == "absent":
        del batch["position_ids"]
    elif values["positions"] == "from_two":
        batch["position_ids"] += 2
    elif values["positions"] == "one_row" and not (packed or left):
        batch["position_ids"] = np.arange(width)[None]
    if values["mask"] == "dense" and width <= 4096:
        batch["attention_mask"] = np.tile(~np.tri(width, dtype=bool), (count, 1, 1, 1))
    if values["local_cp_size"]:
        batch["local_cp_size"] = np.array([values["local_cp_size"]], np.int32)
        if packed:
            batch["local_cp_size"] = reference.packed_seq_params(batch)["local_cp_size"]
    return batch


def _with_keys(batch: Batch, keys: str) -> Batch:
    """The same meaning, under another convention."""
    if keys == "megatron":
        return megatron_style(batch)
    if keys == "tokens":
        batch = reference.shift_labels(batch)
        batch["tokens"], batch["labels"] = batch.pop("input_ids"), batch.pop("shift_labels")
    elif keys == "loss_mask":
        batch["loss_mask"] = batch.pop("labels") != IGNORE
    elif keys == "labels_and_mask":
        batch["loss_mask"] = np.ones_like(batch["labels"])
    elif keys == "transformers" and "cu_seqlens" in batch and "cu_seqlens_padded" not in batch:
        offsets, longest = batch.pop("cu_seqlens"), batch.pop("max_seqlen")
        batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        batch |= {"max_length_q": longest, "max_length_k": longest}
        batch["seq_idx"] = reference.seq_idx(offsets, batch["input_ids"].size)
    return batch


def _cut(batch: Batch, layout: Layout, rank: int, values: dict[str, Any]) -> Batch:
    """A function that has an inverse is judged by what is left after both."""
    cut = {} if values["cut"] == "zigzag" else {"cut": values["cut"]}
    if values["lists"]:
        batch = {key: np.asarray(value).tolist() for key, value in batch.items()}
    if values["unshard"]:
        sharers = values["local_cp_size"] or layout.cp
        shards = {
            peer: reference.shard(batch, layout, peer, **cut)
            for peer in layout.group(rank, "dp", "cp", "sp")
            if _replica(layout, peer, sharers) == _replica(layout, rank, sharers)
        }
        batch = reference.unshard(shards, layout, **cut)
    shard = reference.shard(batch, layout, rank, **cut)
    if values["activations_axis"] is not None:
        for key in shard.keys() & {"input_ids", "tokens"}:
            # Megatron's activations have the sequence first.
            axes, axis = ((0, 1), {"axis": 1}) if values["activations_axis"] else ((1, 0), {})
            activations = np.transpose(np.asarray(shard[key]), axes)
            pieces = [
                reference.split_activations(activations, layout, peer, **axis)
                for peer in layout.group(rank, "tp")
            ]
            shard[key] = np.transpose(reference.gather_activations(pieces, **axis), axes)
    return shard
