"""Checks of what each rank's layers are told about a packed batch, as by `PackedSeqParams`."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, LABELS, PADDED_CU_SEQLENS, SEQ_IDX, TOKENS
from seqcheck.core.observation import Array, Snapshot
from seqcheck.rules.ranks_agreement import stage_fields
from seqcheck.rules.ranks_shards import layout_matches_metadata
from seqcheck.rules.violation import Bound, Place, Violation, in_shards
from seqcheck.trace.boundaries import physical_offsets
from seqcheck.trace.run import Run


def _first_of(snapshot: Snapshot, *keys: str) -> tuple[str, Array | None]:
    return next(((k, snapshot.arrays[k]) for k in keys if k in snapshot.arrays), ("", None))


def _told(run: Run) -> list[tuple[Place, Snapshot, Array]]:
    """The model inputs that say how they are packed, each with where its documents lie."""
    told = []
    for rank, seen in enumerate(run.observations):
        for index, snapshot in enumerate(seen.model_input):
            key, offsets = _first_of(snapshot, *PADDED_CU_SEQLENS.keys, *CU_SEQLENS.keys)
            if snapshot.qkv_format and offsets is not None:
                place = Place(stage="model_input", ranks=(rank,), batch=index, field=key)
                told.append((place, snapshot, offsets.ravel()))
    return told


@layout_matches_metadata.also(when=_told)
def _attention_is_told_of_every_token(run: Run) -> Iterator[Violation]:
    for place, snapshot, offsets in _told(run):
        who, shown = f"Rank {place.ranks[0]}", np.unique(offsets).tolist()
        ranks = int(snapshot.arrays.get("local_cp_size", np.array(run.case.layout.cp)).max())
        _, held = _first_of(snapshot, *TOKENS.keys, LABELS.name)
        seq_idx = snapshot.arrays.get(SEQ_IDX.name)
        if snapshot.qkv_format != "thd":
            message = (
                f"{who} has the boundaries {shown}, and qkv_format is {snapshot.qkv_format}. "
                "Attention and RoPE read boundaries only under thd."
            )
            yield Violation("qkv_format", message, place=place)
        elif held is not None and (held.size * ranks != offsets[-1] or held.size > held.shape[-1]):
            message = (
                f"{who} holds {' x '.join(map(str, held.shape))} of {held.size * ranks} tokens, "
                f"and attention is told of one row with the boundaries {shown}."
            )
            violation = Violation("not covered", message, place=place)
            yield violation.measuring("value", Bound("not", offsets.tolist()), offsets)
        elif seq_idx is not None and seq_idx.size == offsets[-1]:
            starts = [0, *(np.flatnonzero(np.diff(seq_idx.ravel())) + 1).tolist(), seq_idx.size]
            if starts != shown:
                message = f"{who} has the boundaries {shown}, and its seq_idx changes at {starts}."
                yield Violation("seq_idx", message, place=place)


@layout_matches_metadata.also(when=lambda r: r.sharding and r.sharding.pads and r.sharded_batches)
def _padded_documents_are_cut_in_place(run: Run) -> Iterator[Violation]:
    """Where the cut pads each document itself, the padded boundaries say where its tokens lie."""
    for sharded in run.sharded_batches:
        whole, parts = sharded.whole, 2 * len(sharded.shards)
        if whole is None or not sharded.shards:
            continue
        loaded, told = (
            np.unique(next(iter(physical_offsets(fields).values()), 0))
            for fields in (whole.fields, sharded.shards[0].fields)
        )
        lengths = np.diff(told)
        if len(told) != len(loaded) or (lengths < np.diff(loaded)).any() or (lengths % parts).any():
            message = f"The boundaries {loaded.tolist()} are padded to {told.tolist()}."
            yield Violation("boundaries", message, expected=loaded.tolist(), found=told.tolist())
            continue
        offset = np.arange(told[-1]) - np.repeat(told[:-1], lengths)
        chunk = offset * parts // np.repeat(lengths, lengths)
        is_loaded = offset < np.repeat(np.diff(loaded), lengths)
        cells = np.where(is_loaded, offset + np.repeat(loaded[:-1], lengths), -1)
        for index, shard in enumerate(sharded.shards):
            due = cells[np.minimum(chunk, parts - 1 - chunk) == index]
            held = np.resize(shard.fields.tokens, len(due))
            for cell in due[(due >= 0) & (whole.tokens[due] != held)][:1]:
                message = (
                    f"Rank {shard.rank} holds another token in the place of {whole.name(cell)}."
                )
                yield in_shards(sharded, cell, "misplaced", message)


def _needed_beside_boundaries(run: Run) -> list[str]:
    loaded = {key for seen in run.observations for batch in seen.collated for key in batch.arrays}
    reads_seq_idx = run.sharding and run.sharding.state_space and loaded & {*CU_SEQLENS.keys}
    needed = [SEQ_IDX.name] if reads_seq_idx or SEQ_IDX.name in loaded else []
    return [*needed, *loaded & {"local_cp_size"}] if run.sharding else []


@stage_fields.also(when=_needed_beside_boundaries)
def _every_stage_knows_its_documents_and_its_group(run: Run) -> Iterator[Violation]:
    readers = {
        SEQ_IDX.name: "its state-space layers carry one document's state into the next",
        "local_cp_size": "its attention runs over the wrong CP group",
    }
    for key in _needed_beside_boundaries(run):
        for rank, seen in enumerate(run.observations):
            for index, snapshot in enumerate(seen.model_input):
                if key not in snapshot.arrays:
                    place = Place(stage="model_input", ranks=(rank,), batch=index, field=key)
                    message = f"Rank {rank} has no {key}, so {readers[key]}."
                    yield Violation(f"no {key}", message, place=place).measuring(
                        "presence", True, False
                    )
