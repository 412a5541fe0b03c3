"""From a user's command to the results and the summary of its preflight."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from seqcheck.command import views as row_views
from seqcheck.core.chat import Endings
from seqcheck.core.data_summary import DataSummary, View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import NOT_JUDGED, Result
from seqcheck.preflighting.command import scan as scanning
from seqcheck.preflighting.command import user_data
from seqcheck.preflighting.command.launching import Launcher, ScaledRun
from seqcheck.preflighting.command.scan import CommandScan
from seqcheck.preflighting.command.seen_rows import SeenRows
from seqcheck.preflighting.data import views
from seqcheck.preflighting.data.record_findings import BY_RECORD
from seqcheck.preflighting.documents import TAIL, Documents
from seqcheck.preflighting.inspection import Inspection
from seqcheck.preflighting.listing import TOGETHER
from seqcheck.preflighting.matching.matcher import Matcher, columns_of
from seqcheck.preflighting.matching.messages import has_own_loss, is_chat
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.report.spans import BRIEF
from seqcheck.rules.documents_probed import what_is_seen
from seqcheck.trace.chats import endings_of, special_tokens, stop_ids
from seqcheck.trace.trained import of_training

THROUGH_THE_LOADER = 2000
THROUGH_THE_MODEL = 48
"""The records that a second run is given, if the first has not shown all."""
NOT_SEEN = "data not seen"
"""The cause of the error that bars a pass when only part of the data was judged."""
_HIDDEN = "Rows are cut from one stream, and a short record that is cut in two cannot be found."
_NO_TOKENIZER = "The job holds no fast tokenizer of transformers. Name one with --tokenizer."


@dataclass(frozen=True, kw_only=True)
class CommandCheck:
    launcher: Launcher
    inspection: Inspection
    data: str | None
    tokenizer: Any
    """The one that the user named, or None."""
    rows: Sequence[int]

    def outcome(self) -> tuple[list[Result], DataSummary]:
        dataset = user_data.load(self.data, self.inspection) if self.data else ()
        for row in self.rows:
            if not 1 <= row <= len(dataset):
                why = f"They count from 1 to {len(dataset):,}." if self.data else "Give --data."
                raise CannotCheck(f"There is no record {row}. {why}")
        launcher = self.launcher
        if dataset and has_own_loss(dataset[0]):
            launcher.allow_any_loss()
        run = launcher.first_run()
        if run.refusal:
            raise CannotCheck(run.refusal)
        results = list(filter(_bears_on_the_job, run.outcome.results))
        summary = DataSummary(records=len(dataset), seen=0)
        if run.passes:
            found, summary = self._of_data(run, dataset, run.base)
            results = [*found, *(r for r in results if not _is_answered(r, found))]
        elif not run.errors:
            self._bar_a_pass(run, "No batch of the job could be read, so no data was judged.")
        notes = [f"It was scaled down: {'; '.join(run.scaled)}."] if run.scaled else []
        self.inspection.not_checked(
            "the gradient against the loss, later epochs and resuming: `seqcheck run` checks those"
        )
        self.inspection.not_checked("GPU kernels, GPU memory and NCCL: everything ran on CPU")
        return [*self.inspection.results, *results], replace(
            summary,
            source=self.data or "",
            notes=(*notes, *summary.notes, *self.inspection.notes),
            unchecked=tuple(self.inspection.unchecked),
        )

    def _bar_a_pass(self, run: ScaledRun, why: str) -> None:
        """Note that part of the data was not judged. The job may then fail, and cannot pass."""
        error = replace(run.base, status="error", cause=NOT_SEEN, message=why)
        self.inspection.results.append(error)

    def _of_data(
        self, run: ScaledRun, dataset: Any, base: Result
    ) -> tuple[list[Result], DataSummary]:
        self.inspection.progress("reading the batches", 0, 0)
        tokenizer = self.tokenizer or _rebuilt(run.tokenizer)
        if tokenizer is None and self.data:
            raise CannotCheck(f"Rows cannot be matched to --data. {_NO_TOKENIZER}")
        epoch = SeenRows.of(run, tokenizer)
        segments = epoch.training.joined()
        if epoch.left_out:
            self.inspection.not_checked(
                f"which {epoch.left_out:,} rows the sampler leaves out of each epoch: all count as "
                "trained on"
            )
        shown = tuple(row_views.of_training(run.outcome.trainings[0], tokenizer))
        if not self.data or not segments.labelled.any():
            return self._without_records(run, epoch, segments, tokenizer, base, shown)
        self.inspection.progress("matching rows to records", 0, 0)
        endings = _endings(run, tokenizer, segments)
        spelling = Spelling(tokenizer)
        records = dataset.to_list()
        matcher = Matcher(records, columns_of(records, segments, spelling), spelling, endings.turn)
        given = (
            () if epoch.is_complete else self._run_on_the_most_telling(run, epoch, matcher, dataset)
        )
        scan = CommandScan(matcher, epoch, spelling, endings, given)
        if not scan.fates.seen.any():
            message = (
                f"No row that the job trains on holds a record of {self.data}. It reads other "
                "data, or an old cache of its own, or --tokenizer is not its tokenizer."
            )
            summary = DataSummary(records=len(records), seen=0, views=shown)
            return [replace(base, status="error", cause="other data", message=message)], summary
        policy = self.launcher.conditions.settings.policy
        found = scan.results(base, policy, any(map(is_chat, records[0].values())))
        if scan.chats.unread:
            self.inspection.not_checked(scan.chats.limit)
        if scan.fates.is_stream:
            self.inspection.not_checked("templates and cuts, since rows are cut from one stream")
        job = run.outcome.trainings[0]
        first_step = of_training(job, target="")
        is_joined = policy.cross_documents or any(r.cause == "unmarked documents" for r in found)
        attention = TOGETHER if is_joined else what_is_seen(job)
        steps = first_step.steps if first_step else ()
        self.inspection.trained.append(scan.what_is_trained(attention=attention, steps=steps))
        summary = scan.summary()
        if unseen := summary.records - (summary.seen or 0):
            why = _HIDDEN if epoch.is_complete else _why_in_part(run)
            self._bar_a_pass(run, f"{unseen:,} of {len(records):,} records were not seen. {why}")
        shown = () if self.rows else shown[:1]
        return found, replace(summary, views=(*self._views(scan, found), *shown))

    def _without_records(
        self,
        run: ScaledRun,
        epoch: SeenRows,
        segments: Documents,
        tokenizer: Any,
        base: Result,
        shown: tuple[View, ...],
    ) -> tuple[list[Result], DataSummary]:
        ends = (
            sorted(_endings(run, tokenizer, segments).turn)
            if tokenizer and epoch.has_labels
            else []
        )
        remedy = "" if self.data else ": give --data"
        self.inspection.not_checked(f"which records are cut, dropped or changed{remedy}")
        if not epoch.is_complete:
            count = epoch.training.count
            self._bar_a_pass(run, f"Only {count:,} batches were judged. {_why_in_part(run)}")
        elif self.data:
            self._bar_a_pass(run, "No row has a label, so no record of --data was judged.")
        if tokenizer is None:
            self.inspection.notes.append(f"Tokens are shown as ids. {_NO_TOKENIZER}")
        self.inspection.trained.append(scanning.trained_of(segments, tokenizer, ends, epoch))
        summary = scanning.totals_of(epoch, segments, Counter(segments.lengths.tolist()), None)
        found = scanning.of_documents(segments, tokenizer, ends, base)
        return found, replace(summary, views=shown)

    def _run_on_the_most_telling(
        self, first: ScaledRun, epoch: SeenRows, matcher: Matcher, dataset: Any
    ) -> list[int]:
        """Run the job again, on a file of fewer records. Return those, if it went through all."""
        assert self.data is not None
        count = THROUGH_THE_LOADER if first.reading else THROUGH_THE_MODEL
        chosen = list(range(len(dataset)))
        replaced: Any = ()
        if len(dataset) > count and user_data.can_be_replaced(self.data):
            chosen = user_data.most_telling(matcher.by_record, count)
            replaced = (user_data.replacement(self.data, dataset, chosen, self.inspection.scratch),)
        elif first.reading:
            return []
        self.inspection.progress(f"running it again, on {len(chosen):,} records", 0, 0)
        ranks = first.outcome.base.layout.world_size
        passes = 0 if first.reading else 2 * len(chosen)
        failed = "The job failed when it was run on the longest and the empty records."
        try:
            again = self.launcher.run(ranks, most_passes=passes, replaced=replaced)
        except CannotCheck as error:  # This system may give no private view of the files.
            self._bar_a_pass(first, f"{failed}\n{error}")
            return []
        if again.errors or not again.passes:
            why = again.refusal or "\n".join(again.errors) or "It trained on no batch."
            self._bar_a_pass(first, f"{failed}\n{why}")
            return []
        epoch.add(again)
        self.inspection.notes.append(
            f"The job was also run on {len(chosen):,} chosen records: the longest, the empty, and "
            "some of every shape."
        )
        has_ended = again.reading and all(each["has_ended"] for each in again.loaders)
        went_round = passes and len(again.passes) >= passes
        return chosen if has_ended or went_round or again.outcome.seen.ending.is_whole else []

    def _views(self, scan: CommandScan, found: list[Result]) -> list[View]:
        if self.rows:
            return [view for row in self.rows for view in scan.views(row - 1, "", views.WHOLE)]
        first = int(scan.fates.seen.argmax()) + 1
        notes = views.first_of_each(found, first)
        return [view for row, note in notes for view in scan.views(row - 1, note, BRIEF)]


def _why_in_part(run: ScaledRun) -> str:
    """Say why a run did not show a whole epoch."""
    if run.reading:
        return "The job's loader has more rows than are read. Check the data in smaller parts."
    return "The job has no DataLoader whose batches are what its model trains on."


def _bears_on_the_job(result: Result) -> bool:
    """False for the rules that need generated records, and for the links that preflight leaves."""
    if result.cause == NOT_JUDGED:
        return result.link in ("targets", "attention", "update")
    return result.status not in ("inconclusive", "skipped")


def _is_answered(result: Result, found: Sequence[Result]) -> bool:
    """True if the whole data has been judged for what this says of the first batches."""
    judged = {each.rule for each in found}
    broken = {each.rule for each in found if each.is_finding}
    if result.status == "passed":
        return result.rule in judged
    if result.cause == "unmarked documents":
        return result.rule in judged
    return result.status == "warned" and result.rule in broken.intersection(BY_RECORD)


def _rebuilt(described: dict[str, Any]) -> Any:
    if not described.get("backend"):
        return None
    backend = Tokenizer.from_str(described.pop("backend"))
    backend.no_truncation()
    backend.no_padding()
    return PreTrainedTokenizerFast(tokenizer_object=backend, **described)


def _endings(run: ScaledRun, tokenizer: Any, segments: Documents) -> Endings:
    """A trainer's own template may end its turns in a token that the tokenizer's does not."""
    models = (SimpleNamespace(eos_token_id=ids) for ids in run.stops)
    endings = endings_of(tokenizer, stop_ids(tokenizer, *models))
    cells = (segments.stops[:, None] - 1 - np.arange(TAIL)).clip(0)
    lasts = Counter(segments.tokens[cells][segments.labelled[cells]].tolist())
    usual = {id for id in special_tokens(tokenizer) if 2 * lasts[id] > len(segments.lengths)}
    if usual & endings.turn:
        return endings
    return replace(endings, turn=endings.turn | usual - {tokenizer.pad_token_id})
