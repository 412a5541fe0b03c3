"""Rules on what ranks must have in common, and on how they talk to each other."""

from collections.abc import Sequence

import numpy as np

from seqcheck.core.fields import (
    BOUNDARY_KEYS,
    BY_KEY,
    CARRIED,
    CU_SEQLENS,
    LABELS,
    LOSS_MASK,
    MAX_SEQLEN,
    POSITIONS,
    SEQ_IDX,
    SHIFT_LABELS,
    TOKENS,
    keys_where,
)
from seqcheck.core.observation import Array, Crash, Snapshot
from seqcheck.core.result import Line
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, Violations, of_crash
from seqcheck.trace.run import Run
from seqcheck.trace.shards import roles, sharding_groups
from seqcheck.trace.table import Columns, lines, window


def _has_replicas(run: Run) -> bool:
    return run.sharding is not None and run.case.layout.world_size > run.case.layout.dp


@rule(
    "replicas-agree",
    "ranks",
    needs="It needs a layout with tp, pp, cp or sp: --layout tp=2.",
    when=_has_replicas,
    reads=Observes.PEERS,
)
def replicas_agree(run: Run) -> Violations:
    """TP ranks hold equal batches, CP and SP peers one batch, and PP stages the same boundaries.

    Each of these ranks computes a part of one forward pass. Given different data, they still
    produce a loss.
    """
    layout = run.case.layout
    seen = run.observations
    for rank, mine in enumerate(seen):
        here = layout.coordinates(rank)
        if here.tp or here.pp:
            axis = "tp" if here.tp else "pp"
            first = layout.group(rank, axis)[0]
            keys = [
                _needs(role) if here.tp else BOUNDARY_KEYS for role in roles(layout, rank, mine)
            ]
            yield from _equal(
                run, axis.upper(), {first: seen[first].model_input, rank: mine.model_input}, keys
            )
    if run.sharding and not run.sharding.own_batches:
        for first, *peers in sharding_groups(layout, seen):
            for rank in peers:
                if loaded := seen[rank].collated:
                    batches = {first: seen[first].collated, rank: loaded}
                    yield from _equal(run, "CP or SP", batches, [tuple(BY_KEY)] * len(loaded))


def _needs(role: frozenset[str]) -> tuple[str, ...]:
    """Return the keys that a stage reads. Peers may differ in the others."""
    return keys_where(lambda field: field.is_read_by(role) or field.name == "attention_mask")


def _equal(
    run: Run, axis: str, batches: dict[int, list[Snapshot]], keys: Sequence[Sequence[str]]
) -> Violations:
    (first, theirs), (rank, ours) = batches.items()
    peers = f"Rank {rank} and its {axis} peer, rank {first},"
    if len(ours) != len(theirs):
        yield Violation(f"{axis} count", f"{peers} hold {len(ours)} and {len(theirs)} batches.")
        return
    stage = "collated" if axis == "CP or SP" else "model_input"
    for mine, due, compared in zip(ours, theirs, keys, strict=True):
        for key in compared:
            a = mine.arrays.get(key)
            b = due.arrays.get(key)
            if a is None and b is None:
                continue
            if a is None or b is None:
                lacks, has = (rank, first) if a is None else (first, rank)
                message = f"Rank {lacks} has no {key}, and its {axis} peer, rank {has}, has."
                violation = Violation(f"{axis} missing", message)
            elif (a.shape, a.dtype) != (b.shape, b.dtype):
                forms = f"{a.dtype}{list(a.shape)} and {b.dtype}{list(b.shape)}"
                violation = Violation(f"{axis} shape", f"{peers} hold {key} as {forms}.")
            elif not np.array_equal(a, b, equal_nan=a.dtype.kind == "f"):
                table = _side_by_side(run, key, {first: b, rank: a})
                violation = Violation(f"{axis} value", f"{peers} hold different {key}.", table)
            else:
                continue
            yield violation.measuring(
                "peer value", b, a, stage=stage, ranks=(rank, first), field=key
            )


def _side_by_side(run: Run, key: str, arrays: dict[int, Array]) -> tuple[Line, ...]:
    a, b = (np.atleast_1d(array) for array in arrays.values())
    *row, column = np.argwhere(a != b)[0]
    shown = window(a.shape[-1], column)
    tokens = BY_KEY[key].holds == "token ids"
    table: Columns = {"column": shown}
    for rank, array in zip(arrays, (a, b), strict=True):
        values = array[tuple(row)][shown].tolist()
        table[f"rank {rank}"] = [run.source.name_of(int(v)) if tokens else f"{v:g}" for v in values]
    return lines(table, [shown.index(column)])


@rule(
    "stage-fields",
    "ranks",
    needs="It needs a pipeline: --layout pp=2.",
    when=lambda run: run.sharding is not None and run.case.layout.pp > 1,
    reads=Observes.PEERS,
)
def stage_fields(run: Run) -> Violations:
    """Each PP stage holds the fields it needs.

    The first stage embeds tokens, the last one scores labels, and an MTP stage does both.
    Every stage runs attention, so every stage needs a packed batch's boundaries.
    """
    layout = run.case.layout
    for rank, seen in enumerate(run.observations):
        loader = layout.group(rank, "pp", "tp")[0]
        loaded = {key for snapshot in run.observations[loader].collated for key in snapshot.arrays}
        needs = [(field, field.keys) for field in (CU_SEQLENS, MAX_SEQLEN, TOKENS, POSITIONS)]
        needs.append((LABELS, (LABELS.name, SHIFT_LABELS.name)))
        # A mask may have been folded into shift_labels, as shards-reassemble then checks.
        needs.append((LOSS_MASK, (LOSS_MASK.name, *{SHIFT_LABELS.name} - loaded)))
        needs += [(field, field.keys) for field in CARRIED]
        inputs = zip(roles(layout, rank, seen), seen.model_input, strict=True)
        for index, (role, snapshot) in enumerate(inputs):
            for field, keys in needs:
                key = next((key for key in keys if key in loaded), None)
                if key and field.is_read_by(role) and not snapshot.arrays.keys() & keys:
                    stage = " and ".join(sorted(role)) or "middle"
                    held = ", ".join(snapshot.arrays) or "nothing"
                    message = f"Rank {rank}, a {stage} stage, has no {key}. It holds {held}."
                    yield _not_held(key, message, rank, index)


def _not_held(key: str, message: str, rank: int, batch: int) -> Violation:
    violation = Violation(f"no {key}", message, stage="model_input", ranks=(rank,), batch=batch)
    return violation.lacking(key)


def _used_collectives(outcome: Run | Crash) -> bool:
    if isinstance(outcome, Crash):
        return outcome.rule == "collectives-match"
    return any(seen.collectives for seen in outcome.observations)


@rule(
    "collectives-match",
    "ranks",
    needs="It needs ranks that communicate.",
    when=_used_collectives,
    reads=Observes.COLLECTIVES,
)
def collectives_match(outcome: Run | Crash) -> Violations:
    """A group's members issue the same collectives, with the same shapes, dtypes and source.

    A mismatch hangs the job, aborts it, or silently reads one tensor's bytes as another's.
    """
    if isinstance(outcome, Crash):
        yield of_crash(outcome)


def _needed_beside_boundaries(run: Run) -> list[str]:
    loaded = {key for seen in run.observations for batch in seen.collated for key in batch.arrays}
    reads_seq_idx = run.sharding and run.sharding.state_space and loaded & {*CU_SEQLENS.keys}
    needed = [SEQ_IDX.name] if reads_seq_idx or SEQ_IDX.name in loaded else []
    return [*needed, *loaded & {"local_cp_size"}] if run.sharding else []


@stage_fields.also(when=_needed_beside_boundaries)
def _every_stage_knows_its_documents_and_its_group(run: Run) -> Violations:
    readers = {
        SEQ_IDX.name: "its state-space layers carry one document's state into the next",
        "local_cp_size": "its attention runs over the wrong CP group",
    }
    for key in _needed_beside_boundaries(run):
        for rank, seen in enumerate(run.observations):
            for index, snapshot in enumerate(seen.model_input):
                if key not in snapshot.arrays:
                    message = f"Rank {rank} has no {key}, so {readers[key]}."
                    yield _not_held(key, message, rank, index)
