"""seqcheck's own reference, which must pass every rule like any other target."""

from functools import partial
from typing import Any

import numpy as np

from seqcheck import options, reference
from seqcheck.case import Case, Layout
from seqcheck.observation import Encoding, Observation, Sharding, Snapshot
from seqcheck.options import Option, Spec, flag
from seqcheck.policy import Policy
from seqcheck.reference.arguments import Batch
from seqcheck.targets import device
from seqcheck.targets.calls import CALL_OPTIONS, observe_call, pad_id
from seqcheck.targets.driver import BuiltIn, Driver, Job, versions, watching
from seqcheck.targets.whole_batches import (
    cut_multiple,
    dealt_rows,
    megatron_style,
    repeating,
    whole_batch,
)
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS


class Collation:
    """Packing, collation and label shifting, on one rank."""

    spec = Spec(
        kinds=("sft", "preference", "unpaired"),
        options=(
            options.max_length(),
            Option("packing", (None, "best_fit", "wrapped")),
            Option("overflow", ("cut", "split", "drop"), needs={"packing": ("best_fit",)}),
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
            Option("targets", ("labels", "completion_mask", None)),
            flag("shift_labels"),
            flag("ends_with_eos"),
            options.PAD_TOKEN_ID,
            *CALL_OPTIONS,
        ),
        max_examples=400,
        versions=versions("numpy"),
    )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values: dict[str, Any] = self.spec.values(case)
        sft, pad = case.kind == "sft", pad_id(values, EOS)
        packing = values["packing"] if sft and values["max_length"] else None
        per_document = values["pad_documents_to_multiple_of"] if sft else None
        multiple = values["pad_to_multiple_of"]
        policy = Policy(
            max_length=values["max_length"],
            truncation_mode="keep_start" if packing else values["truncation_mode"],
            overflow=values["overflow"] if packing else "cut",
            pad_to_multiple_of=int(np.lcm(multiple or 1, per_document))
            if per_document
            else multiple,
            packs=packing == "best_fit",
            cross_documents=packing == "wrapped",
            drops_unsupervised=True,
        ).declaring(case.declared)
        encoding = Encoding(
            eos_token_id=EOS if values["ends_with_eos"] else None,
            supervise="all" if sft and not values["targets"] else "completions",
            pad_ids=(pad,),
        )
        shared = {name: values[name] for name in ("max_length", "truncation_mode", "padding_side")}
        shared |= {"pad_token_id": pad, "pad_to_multiple_of": policy.pad_to_multiple_of}

        def collate(rows: list[Row]) -> Batch:
            if packing:
                rows = reference.pack(
                    rows,
                    max_length=values["max_length"],
                    strategy=packing,
                    overflow=values["overflow"],
                )
            functions: dict[str, Any] = {
                "sft": partial(
                    reference.collate_sft,
                    padding_free=values["padding_free"],
                    pad_documents_to_multiple_of=per_document,
                ),
                "preference": reference.collate_preference,
                "unpaired": reference.collate_unpaired,
            }
            batch: Batch = functions[case.kind](rows, **shared)
            return reference.shift_labels(batch) if values["shift_labels"] else batch

        def rows_of(case: Case) -> list[Row]:
            """A sound pipeline filters out the rows that truncation would leave with no target."""
            source = Source(case, encoding, policy)
            useless = {
                sequence.example
                for sequence in source.sequences
                if sequence.droppable and sequence.kept
            }
            return [
                row
                for i, row in enumerate(token_rows(source, values["targets"]))
                if i not in useless
            ]

        return observe_call(
            Observation(policy=policy, encoding=encoding), case, lambda: collate, rows_of
        )


class Distribution:
    """The TP broadcast, the stages' fields and the cuts, on real ranks."""

    def __init__(self, layout: Layout) -> None:
        self.tp_group: Any = None
        cuts = ("zigzag", "per_document", "contiguous") if layout.cp > 1 else ("contiguous",)
        sizes = [n for n in range(1, layout.dp * layout.cp + 1) if layout.dp * layout.cp % n == 0]
        self.spec = Spec(
            options=(
                flag("packed"),
                Option("cut", cuts),
                flag("megatron_keys"),
                flag("dense_mask", packed=(False,), cut=("zigzag", "contiguous")),
                Option("local_cp_size", (None, *sizes) if layout.cp > 1 else (None,)),
                Option("virtual_stages", (1, 2) if layout.pp > 1 else (1,)),
                Option("mtp_stage", (None, *range(1, layout.pp))),
            ),
            groups=("batch", "tokens", "ranks", "contract"),
            max_examples=60,
            empty_rows=False,
            needs_ranks=True,
            versions=versions("numpy", "torch"),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        layout, here = case.layout, case.layout.coordinates(rank)
        values: dict[str, Any] = self.spec.values(case)
        sharers = values["local_cp_size"] or layout.cp
        replica, replicas = (
            (here.dp * layout.cp + here.cp) // sharers,
            layout.dp * layout.cp // sharers,
        )
        chunks = range(values["virtual_stages"])
        stages = [chunk * layout.pp + here.pp for chunk in chunks]
        ends = {"first": 0, "last": layout.pp * len(chunks) - 1, "mtp": values["mtp_stage"]}
        roles = tuple(
            frozenset(name for name, at in ends.items() if at == stage) for stage in stages
        )
        seen = Observation(
            policy=repeating(Policy(), replicas),
            sharding=Sharding(cut=values["cut"], group=replica, roles=roles),
        )
        whole = None
        if here.tp == 0:
            whole = self._load(
                dealt_rows(case, replica, replicas), Layout(cp=sharers, sp=layout.sp), values
            )
            seen.collated.append(Snapshot.of(whole))
        with watching(seen):
            for chunk, role in zip(chunks, roles, strict=True):
                batch = whole and reference.stage_fields(
                    reference.shift_labels(whole),
                    layout,
                    rank,
                    virtual_stage=chunk,
                    virtual_stages=len(chunks),
                    mtp="mtp" in role,
                )
                if layout.tp > 1:
                    batch = reference.broadcast_batch(
                        batch, self._group(layout, rank), device=device.current()
                    )
                seen.model_input.append(
                    Snapshot.of(reference.shard(batch or {}, layout, rank, cut=values["cut"]))
                )
        return seen

    @staticmethod
    def _load(rows: list[Row], sharers: Layout, values: dict[str, Any]) -> Batch:
        per_document = values["cut"] == "per_document"
        batch = whole_batch(
            rows,
            cut_multiple(sharers),
            packed=values["packed"] or per_document,
            pad_documents=per_document,
        )
        count, width = batch["input_ids"].shape
        if values["megatron_keys"]:
            batch = megatron_style(batch)
        if values["dense_mask"] and width <= 4096:
            batch["attention_mask"] = np.tile(~np.tri(width, dtype=bool), (count, 1, 1, 1))
        if values["local_cp_size"]:
            batch["local_cp_size"] = np.array([values["local_cp_size"]], np.int32)
        return batch

    def _group(self, layout: Layout, rank: int) -> Any:
        import torch.distributed as dist

        if self.tp_group is None:
            groups = [layout.group(first, "tp") for first in range(0, layout.world_size, layout.tp)]
            self.tp_group, _ = dist.new_subgroups_by_enumeration(groups)
        return self.tp_group


def load(job: Job) -> Driver:
    return Collation() if job.layout.world_size == 1 else Distribution(job.layout)


TARGET = BuiltIn(
    name="reference",
    summary="seqcheck's own collation, packing and sharding",
    load=load,
    layouts=(Layout(), Layout(sp=2), Layout(tp=2, pp=3), Layout(dp=2, cp=2, sp=2)),
    axes=("dp", "tp", "pp", "cp", "sp"),
)
