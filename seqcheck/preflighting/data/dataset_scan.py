"""Scans a dataset: every record before truncation, and then every batch of one epoch.

Each result names its records, and gives their share of the data.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.data_summary import DataSummary, LargestBatch
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Crash
from seqcheck.core.result import Result
from seqcheck.core.trained import MOST_RECORDS, Trained
from seqcheck.guarding.trainer import (
    collator_library,
    policy_of,
    samplers_of,
    samples_completions,
    scores_sequences,
    tokenizer_of,
)
from seqcheck.preflighting.data.batches import Collated, EpochOfBatches
from seqcheck.preflighting.data.preparation import Prepared
from seqcheck.preflighting.data.record_findings import BY_RECORD, about, of_evidence, with_chats
from seqcheck.preflighting.data.shapes import ByShape
from seqcheck.preflighting.data.totals import BatchTotals
from seqcheck.preflighting.documents import COLUMNS, Documents, RecordFlagger, column, of_table
from seqcheck.preflighting.listing import ALONE, TOGETHER, Listing, name_of
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.rules.tally import Fault, Tally
from seqcheck.rules.violation import of_crash, on_users_text
from seqcheck.search.session import Progress
from seqcheck.trace.dataset import EpochTotals, Prompts, Records
from seqcheck.trace.untraced import Context

CHUNK = 256
LONGEST_KEPT = 32


class DatasetScan:
    def __init__(
        self,
        prepared: Prepared,
        attention: str,
        model_config: Any,
        ends: list[int],
        progress: Progress,
        show: Collection[int],
    ) -> None:
        """Run the scan. The batches whose indices are in `show` are kept in `shown`."""
        self.prepared = prepared
        self.trainer = prepared.trainer
        self.policy = policy_of(self.trainer)
        self.progress = progress
        self.rules = [rule for rule in all_rules() if rule.id not in BY_RECORD]
        self.tokenizer = tokenizer_of(self.trainer)
        columns = getattr(prepared.uncut, "column_names", ())
        self.pairs = "chosen_ids" in columns
        self.only_prompts = samples_completions(self.trainer)
        self.positions = getattr(model_config, "max_position_embeddings", None)
        own_rows = prepared.numbers is not None and not self.only_prompts
        self.by_batch = own_rows and "seq_lengths" not in columns
        """The batches tell which record each token came from, which packed rows do not."""
        # A template that is cloned from another model may add embeddings.
        resized = getattr(self.trainer.args, "chat_template_path", None)
        # Rows that came already wrapped end wherever the limit fell, with or without EOS.
        is_wrapped = self.policy.cross_documents and self.by_batch
        records = Records(
            flags=np.zeros(prepared.records, np.uint16),
            policy=self.policy,
            pairs=self.pairs,
            knows_ends=bool(ends) and not scores_sequences(self.trainer) and not is_wrapped,
            vocabulary=None if resized else getattr(model_config, "vocab_size", None),
        )
        self.flagger = RecordFlagger(records, self.tokenizer, ends)
        self.lengths: Counter[int] = Counter()
        self.longest = np.empty((2, 0), np.int64)
        """Two rows: the lengths of the longest sequences, and their records."""
        self.kept = self.trained = self.batches = 0
        self.due, self.found = np.zeros((2, 2), np.int64)
        """The count and the sum of the ids that packing should leave, and of those that it did."""
        self.totals = BatchTotals()
        self.tally = Tally()
        self.tally.place = 1  # The number of the batch that is being read.
        self.chats = ByShape(all_rules(), prepared.records)
        self.listing = Listing()
        self._whole_lengths: dict[str, int] = {}
        self.roles: dict[str, int] = {}
        self.role_sample = 0
        self.boundaries: set[str] = set()
        """The keys that mark the boundaries of documents in packed batches."""
        self.crashed = False
        """Some batches were never made, so nothing is known of their records."""
        self.shown: dict[int, Collated] = {}
        if prepared.uncut is not None:
            wanted = [name for name in COLUMNS if name in columns]
            self.uncut = prepared.uncut.select_columns(wanted).with_format("arrow")
            self._read_records()
        if self.only_prompts:
            self.kept = sum(self.lengths.elements())
        elif len(self.trainer.train_dataset):
            pad = getattr(self.tokenizer, "pad_token_id", None)
            context = Context(
                policy=self.policy, sharded=False, pad_token_id=pad, attention=attention
            )
            self._read_batches(context, show)

    def documents_of(self, table: object) -> Documents:
        return of_table(table, completion_only=getattr(self.trainer, "completion_only_loss", False))

    def _read_records(self) -> None:
        # A user who turns completion_only_loss off means to train on prompts.
        prompts = getattr(self.trainer.args, "completion_only_loss", None) is not False
        own_collator = collator_library(self.trainer) == "trl"
        for index, table in enumerate(self.uncut.iter(CHUNK)):
            self.progress("measuring records", index * CHUNK, len(self.uncut))
            whole = self.documents_of(table)
            self._measure(whole)
            if own_collator and "input_ids" in table.column_names:
                self.flagger.own_masks(whole, table, prompts=prompts)
            if not self.by_batch:
                packed = whole.packed(self.policy)
                self._as_trained(packed)
                self.due += len(packed.tokens), packed.tokens.sum()

    def _sides(self, documents: Documents) -> list[str]:
        half = len(documents.records) // 2
        return ["+"] * half + ["-"] * half if self.pairs else []

    def _as_trained(self, documents: Documents) -> None:
        self.flagger.as_trained(documents)
        self.listing.add(documents, self._sides(documents))

    def what_is_trained(self) -> Trained:
        for use in self.listing.uses:
            lost = max(self._whole_lengths.get(use.name, 0) - len(use.tokens), 0)
            use.cut = (lost, 0) if self.policy.truncation_mode == "keep_end" else (0, lost)
        # Which records a sampler leaves out is not known, so all count once.
        return self.listing.trained(
            self.tokenizer,
            self.flagger.ends,
            attention=TOGETHER if self.policy.cross_documents else ALONE,
            tokens=self.kept,
            labels=self.trained,
        )

    def _measure(self, whole: Documents) -> None:
        sides = self._sides(whole)
        for at in np.flatnonzero(whole.lengths > (self.policy.limit or math.inf)).tolist():
            if whole.records[at] < MOST_RECORDS:
                name = name_of(whole.records[at], sides[at] if sides else "")
                self._whole_lengths[name] = int(whole.lengths[at])
        self.flagger.before_truncation(whole)
        self.lengths.update(whole.lengths.tolist())
        both = np.hstack([self.longest, [whole.lengths, whole.records]])
        self.longest = both[:, np.argsort(-both[0], kind="stable")[:LONGEST_KEPT]]

    def _read_batches(self, context: Context, show: Collection[int]) -> None:
        waiting: list[Documents] = []
        try:
            self.epoch = epoch = EpochOfBatches(self.trainer, context)
        except Exception as error:
            self._crashed("The trainer cannot make its loader.", error, [])
            return
        total = len(epoch.sampler)
        for index, indices in enumerate(epoch):
            if index % 16 == 0:
                self.progress("collating batches", index, total)
            self.tally.place = index + 1
            try:
                batch = epoch.collate(indices)
            except CannotCheck:
                raise
            except Exception as error:
                self._crashed("The collator crashes.", error, indices)
                continue
            self._count(batch)
            self._judge(batch)
            if index in show and index < total:
                self.shown[index] = batch
            if self.by_batch:
                # A collator of the user's own may reorder its rows.
                alone = [batch] if epoch.keeps_order else [epoch.collate([i]) for i in indices]
                waiting += [one.documents(self.records_of(one.indices)) for one in alone]
                if self.pairs or len(waiting) >= 64:
                    self._flag(waiting)
        self._flag(waiting)
        self.batches = total

    def _crashed(self, what: str, error: Exception, rows: list[int]) -> None:
        self.crashed = True
        crash = on_users_text(Crash.of(error))
        violation = of_crash(replace(crash, message=f"{what} {crash.message}"))
        self.tally.note("no-crash", violation).records.update(self.records_of(rows))
        self.tally.cases["no-crash"] += 1

    def _flag(self, waiting: list[Documents]) -> None:
        """Flag the documents of many batches at once, since NumPy's cost is mostly by the call."""
        if waiting:
            joined = Documents.joined(waiting)
            if self.prepared.uncut is None:
                self._measure(joined)
            self._as_trained(joined)
            waiting.clear()

    def records_of(self, indices: list[int]) -> list[int]:
        """Return the records behind these rows of the trainer's dataset, or none if it packs."""
        numbers = self.prepared.numbers
        return [] if numbers is None else numbers[indices].tolist()

    def _count(self, batch: Collated) -> None:
        grid = batch.grid
        real = int(batch.lengths.sum())
        self.kept += real
        self.trained += int(np.count_nonzero(batch.labelled & batch.real))
        if not self.by_batch:
            self.found += real, grid.tokens[batch.real].sum()
        shape = LargestBatch(number=self.tally.place, rows=grid.rows, width=grid.width)
        self.totals.add(shape, grid.tokens.size - real)
        if self.totals.largest is shape:
            records = sorted(record + 1 for record in self.records_of(batch.indices))
            self.totals.largest = replace(shape, records=tuple(records))

    def _judge(self, batch: Collated) -> None:
        verdicts = self.tally.judge([batch.grid] if batch.grid.tokens.size else [], self.rules)
        if "documents-isolated" in verdicts:
            self.boundaries.update(batch.grid.declared)
        if not any(verdicts.values()):
            return
        grids = {i: self.epoch.collate([i]).grid for i in batch.indices if self.by_batch}
        alone = {i: judge([grid], self.rules) for i, grid in grids.items() if grid.tokens.size}
        for rule, violations in verdicts.items():
            # Blame the rows that break the rule alone, or else all the rows of the batch.
            rows = [i for i, own in alone.items() if own.get(rule)] or batch.indices
            for violation in violations:
                self.tally.faults[rule][violation.cause].records.update(self.records_of(rows))

    def results(self, base: Result) -> list[Result]:
        """Return one result for each finding, and one for each rule that applied and had none."""
        found = []
        for evidence in self._evidence(base.layout):
            by_record = isinstance(evidence, Records | Prompts)
            cases = self.prepared.records if by_record else self.totals.widths.total()
            found += of_evidence(evidence, base, cases)
        found += self.tally.results(base, self._of_batches)
        return with_chats(found, self.chats.tally, base)

    def _of_batches(self, finding: Result, fault: Fault) -> Result:
        text = (
            f"{finding.message}\nThat is in batch {fault.place:,}, the first of "
            f"{fault.count:,} with this fault."
        )
        if not fault.records:
            return replace(finding, message=text, cases=self.totals.widths.total())
        return about(
            finding,
            sorted(fault.records),
            self.prepared.records,
            f"their batches are wrong.\n{text}",
        )

    def _evidence(self, layout: Layout) -> list[object]:
        """Return the evidence that the rules can judge once the whole epoch has been seen."""
        if self.crashed:
            return []
        if self.only_prompts:
            args = self.trainer.args
            lengths = np.concatenate([column(t, "input_ids")[1] for t in self.uncut.iter(CHUNK)])
            needed = args.generation_batch_size // args.num_generations
            return [Prompts(lengths, needed, args.max_completion_length or 0, self.positions)]
        records = self.flagger.records
        if not self.totals.widths:
            return [records]
        packing = (
            (self.due.tolist(), self.found.tolist()) if self.prepared.numbers is None else None
        )
        totals = EpochTotals(layout=layout, widths=self.totals.widths, packing=packing)
        return [records, samplers_of(self.epoch.loader), totals]

    def summary(self) -> DataSummary:
        return replace(
            self.totals.summary(self.lengths, self.policy.limit, self.kept, self.trained),
            batches=self.batches,
            roles=self.roles,
            role_sample=self.role_sample if self.role_sample < self.prepared.records else None,
        )
