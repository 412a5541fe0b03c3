"""What a script must assert, worked out from one run of the witness."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from seqcheck.core.observation import Array, Snapshot
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import RULES, all_rules
from seqcheck.rules.violation import Violation
from seqcheck.trace import shards
from seqcheck.trace.batch import Batch
from seqcheck.trace.grid import KNOWN_KEYS, TOKEN_KEYS
from seqcheck.trace.run import Run
from seqcheck.trace.vocabulary import IGNORE

_CHECKS = {
    "no-crash": "runs",
    "fields-aligned": "fields",
    "length-bounded": "width",
    "length-divisible": "multiple",
    "positions-correct": "positions",
    "boundaries-consistent": "boundaries",
    "padding-unsupervised": "next_token",
    "no-cross-document-target": "next_token",
    "shift-exactly-once": "next_token",
    "supervision-exact": "supervision",
    "has-supervision": "some_target",
    "tokens-conserved": "counts",
    "truncation-per-example": "counts",
    "one-terminator": "counts",
    "pairs-aligned": "pairs",
    "packing-efficient": "bins",
    "pure": "repeatable",
    "shards-reassemble": "counts",
    "layout-matches-metadata": "cut",
    "replicas-agree": "replicas",
    "collectives-match": "replicas",
    "stage-fields": "stage",
    "dp-partition": "partition",
    "epoch-complete": "epochs",
    "order-follows-seed": "order",
    "resume-is-suffix": "resume",
    "documents-isolated": "isolation",
    "gradient-matches": "gradient",
}
_CHECKS_BY_CAUSE = {
    ("length-bounded", "too long"): "counts",
    ("one-terminator", "masked"): "supervision",
    ("shards-reassemble", "target lost"): "supervision",
    ("shards-reassemble", "target added"): "supervision",
    ("tokens-conserved", "out of order"): "unbroken",
    ("tokens-conserved", "parted"): "unbroken",
}
_ON_MODEL_INPUT = ("counts", "unbroken", "cut", "stage", "isolation", "gradient")

Document = tuple[list[int], list[int]]
"""Its token ids, and its unshifted labels."""


@dataclass(frozen=True)
class Evidence:
    run: Run
    rule: str
    violation: Violation

    @classmethod
    def of(cls, run: Run, plain: Run, rule: str, violation: Violation) -> "Evidence":
        """Where an option that should not matter does, the script shows the rule that it breaks."""
        if RULES[rule].neutral and (rule != "pure" or run.crash):
            others = [other for other in all_rules() if other.neutral is None]
            before = judge(plain, others)
            for other, found in judge(run, others).items():
                old = {violation.cause for violation in before.get(other, ())}
                if new := [violation for violation in found if violation.cause not in old]:
                    return cls(run, other, new[0])
        return cls(run, rule, violation)

    @property
    def check(self) -> str | None:
        """The name of the macro that states the rule, if there is one."""
        return _CHECKS_BY_CAUSE.get((self.rule, self.violation.cause), _CHECKS.get(self.rule))

    @cached_property
    def in_collated(self) -> bool:
        """Whether the collator's output shows it. That needs no training, and is shorter."""
        run, cause = self.run, self.violation.cause
        if run.crash:
            return False
        if not any(seen.model_input for seen in run.observations):
            return True
        if self.check == "replicas":
            return cause.startswith("CP or SP")
        if self.check in _ON_MODEL_INPUT or RULES[self.rule].group == "ranks":
            return False
        early = [
            replace(seen, model_input=[], steps=[], sharding=None) for seen in run.observations
        ]
        found = judge(Run(run.case, early), [RULES[self.rule]]).get(self.rule, [])
        return any(violation.cause == cause for violation in found)

    @cached_property
    def snapshots(self) -> list[list[Snapshot]]:
        """By rank, the batches that the script will look at."""
        return [s.collated if self.in_collated else s.model_input for s in self.run.observations]

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """One array for each key of those batches."""
        return {k: v for rank in self.snapshots for s in rank for k, v in s.arrays.items()}

    @property
    def readers(self) -> list[int]:
        """The ranks whose batches together hold the data once."""
        layout = self.run.case.layout
        if self.in_collated:
            return shards.loading_ranks(layout, self.run.observations)
        return [rank for rank in range(layout.world_size) if not layout.coordinates(rank).tp]

    @property
    def token_keys(self) -> list[str]:
        plain = [key for key in TOKEN_KEYS if key in self.arrays]
        return plain or [key for key in self.arrays if "input_ids" in key]

    @property
    def target_keys(self) -> tuple[str, str]:
        """The key of the tokens, and the key that says what they predict."""
        for ending in ("shift_labels", "loss_mask", "labels", "completion_mask"):
            for key in sorted(self.arrays, key=len):
                for tokens in (key.removesuffix(ending) + name for name in TOKEN_KEYS):
                    if key.endswith(ending) and tokens in self.arrays:
                        return tokens, key
        return self.token_keys[0], "labels"

    @property
    def traced(self) -> list[Batch]:
        return self.run.stages[0 if self.in_collated else -1].batches

    @cached_property
    def documents(self) -> list[Document]:
        """What should reach the model. Where the batches decide that, it is read off them."""
        run, source = self.run, self.run.source
        as_batched = run.policy.cross_documents or run.policy.overflow == "split"
        if not (as_batched or self.rule == "shards-reassemble"):
            labels = np.where(source.supervised, source.tokens, IGNORE)
            spans = [slice(s.kept.start, s.kept.stop) for s in source.sequences if s.kept]
            return [(source.tokens[span].tolist(), labels[span].tolist()) for span in spans]
        documents: dict[bytes, Document] = {}
        for batch in self.traced:
            due = batch.predicts if self.rule == "shards-reassemble" else batch.expected
            for cells in batch.documents():
                ids, targets = batch.tokens[cells].tolist(), due[cells].tolist()
                # Labels that come shifted may hold a last token that the inputs do not.
                ids += [target for target in targets[-1:] if target != IGNORE]
                documents[repr(ids).encode()] = (ids, [IGNORE, *targets][: len(ids)])
        return list(documents.values())

    @property
    def repeats(self) -> bool:
        """Whole examples may be repeated, to give every rank as many batches."""
        return self.run.policy.dp_tail == "repeat" and self.rule != "shards-reassemble"

    @cached_property
    def counts(self) -> dict[int, int]:
        """How often tokens should be held: those whose count is wrong, and a few beside them."""
        run, source = self.run, self.run.source
        held = Counter(
            token
            for rank in self.readers
            for snapshot in self.snapshots[rank]
            for key in snapshot.arrays.keys() & self.token_keys
            for token in snapshot.arrays[key].ravel().tolist()
        )
        if self.rule == "shards-reassemble":
            whole = [token for batch in self.traced for token in batch.tokens[batch.cells].tolist()]
            due = Counter(whole)
        else:
            kept = source.kept.copy()
            for sequence in source.sequences:
                span = slice(sequence.start, sequence.stop)
                kept[span] &= not sequence.droppable or run.final.seen[span].any()
            due = Counter(source.tokens[kept].tolist())
        # Beside labels that come shifted, a last token need not be among the inputs.
        optional = source.tokens[source.closes & run.final.shifted].tolist()
        tokens = sorted(
            {*held, *due} - {*run.encoding.pad_ids, *(t for t in optional if not held[t])}
        )
        if self.rule != "one-terminator" and self.violation.cause != "foreign":
            # Special tokens have other rules, so a release may fix this fault and not those.
            ordinary = [token for token in tokens if source.origin(np.array(token)) >= 0]
            tokens = ordinary if any(held[t] != due[t] for t in ordinary) else tokens
        tokens.sort(key=lambda token: held[token] == due[token])
        return {t: min(due[t], 1) if self.repeats else due[t] for t in sorted(tokens[:16])}

    @property
    def positions(self) -> dict[int, int]:
        """Where each ordinary token should be."""
        due: dict[int, int] = {}
        for batch in self.traced:
            given = batch.fields.positions
            sharded = self.violation.cause == "shard position" and given is not None
            positions = given.ravel() if given is not None and sharded else batch.due_positions
            cells = batch.cells[self.run.source.origin(batch.tokens[batch.cells]) >= 0]
            wrong_first = (
                cells
                if given is None
                else cells[np.argsort(given.ravel()[cells] == positions[cells], kind="stable")]
            )
            cells = np.sort(wrong_first[:32])
            due |= dict(zip(batch.tokens[cells].tolist(), positions[cells].tolist(), strict=True))
        return due

    @property
    def unsupervised(self) -> list[list[int]]:
        """The documents that are cut down to no target."""
        return [ids for ids, labels in self.documents if set(labels[1:]) <= {IGNORE}]

    @property
    def culprit(self) -> dict[str, Any]:
        """The first batch that breaks a batch rule alone, with its documents."""
        batches = [batch for batch in self.traced if batch.place.rank == self.readers[0]]
        several = [batch for batch in batches if len(batch.lengths) > 1]
        batch = (several or batches)[0]
        return {
            "index": batch.place.index,
            "cells": batch.cells.tolist(),
            "starts": batch.cells[batch.bounds[:-1]].tolist(),
            "longest": int(batch.lengths.max(initial=0)),
            "keys": [*batch.declared_starts, *(k for k in batch.fields.metadata if "max" in k)],
        }

    @property
    def named_keys(self) -> list[str]:
        """The batch's keys that the message names, or else all the usual ones."""
        named = [word for word in re.findall(r"\w+", self.violation.message) if word in KNOWN_KEYS]
        return named[:1] or ["input_ids", "tokens", "labels", "loss_mask", "position_ids"]

    @property
    def peers(self) -> list[list[int]]:
        """The groups of ranks that should hold equal batches."""
        layout, axis = self.run.case.layout, self.violation.cause[:2]
        if axis == "CP":
            return shards.cutting_groups(layout, self.run.observations)
        groups = (layout.group(r, "pp" if axis == "PP" else "tp") for r in range(layout.world_size))
        return [list(group) for group in dict.fromkeys(map(tuple, groups))]

    @property
    def named_rank(self) -> int:
        found = re.search(r"[Rr]ank (\d+)", self.violation.message)
        return int(found[1]) if found else 0
