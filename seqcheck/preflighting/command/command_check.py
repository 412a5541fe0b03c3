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
from seqcheck.core.data_summary import DataSummary
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import NOT_JUDGED, Result
from seqcheck.preflighting.command import user_data
from seqcheck.preflighting.command.launching import Launcher, ScaledRun
from seqcheck.preflighting.command.scan import CommandScan
from seqcheck.preflighting.command.seen_rows import SeenRows
from seqcheck.preflighting.data import record_findings, views
from seqcheck.preflighting.documents import TAIL, Documents
from seqcheck.preflighting.inspection import Inspection
from seqcheck.preflighting.listing import TOGETHER, Listing
from seqcheck.preflighting.matching.matcher import Matcher, columns_of
from seqcheck.preflighting.matching.messages import has_own_loss, is_chat
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.rules.documents_probed import what_is_seen
from seqcheck.trace.chats import endings_of, special_tokens, stop_ids
from seqcheck.trace.trained import of_training

THROUGH_THE_LOADER = 2000
THROUGH_THE_MODEL = 48
"""The records that a second run is given, if the first has not shown all."""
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
        views.require_rows(self.rows, len(dataset))
        launcher = self.launcher
        if dataset and has_own_loss(dataset[0]):
            launcher.allow_any_loss()
        run = launcher.first_run()
        if run.refusal:
            raise CannotCheck(run.refusal)
        if run.scaled:
            self.inspection.notes.append(f"It was scaled down: {'; '.join(run.scaled)}.")
        results = list(filter(_bears_on_the_job, run.outcome.results))
        summary = DataSummary(records=0)
        if run.passes:
            found, summary = self._of_data(run, dataset)
            results = [*found, *(r for r in results if not _is_answered(r, found))]
        elif not run.errors:
            self.inspection.bar_a_pass(
                "No batch of the job could be read, so no data was judged.", run.base
            )
        self.inspection.not_checked(
            "the gradient against the loss, later epochs and resuming: `seqcheck run` checks those"
        )
        seen = summary.seen or 0
        return results, replace(summary, records=len(dataset), seen=seen, source=self.data or "")

    def _of_data(self, run: ScaledRun, dataset: Any) -> tuple[list[Result], DataSummary]:
        self.inspection.announce("reading the batches")
        tokenizer = self.tokenizer or _rebuilt(run.tokenizer)
        if tokenizer is None and self.data:
            raise CannotCheck(f"Rows cannot be matched to --data. {_NO_TOKENIZER}")
        epoch = SeenRows.of(run, tokenizer)
        segments = epoch.training.joined()
        self.inspection.note_left_out(epoch.left_out)
        job = run.outcome.trainings[0]
        shown = tuple(row_views.of_training(job, tokenizer))
        if not self.data or not segments.labelled.any():
            found, summary = self._without_records(run, epoch, tokenizer)
            return found, replace(summary, views=shown)
        self.inspection.announce("matching rows to records")
        endings = _endings(run, tokenizer, segments)
        spelling = Spelling(tokenizer)
        records = dataset.to_list()
        matcher = Matcher(records, columns_of(records, segments, spelling), spelling, endings.turn)
        given = (
            () if epoch.is_complete else self._run_on_the_most_telling(run, epoch, matcher, dataset)
        )
        scan = CommandScan(matcher, epoch, endings, given)
        if not scan.fates.seen.any():
            message = (
                f"No row that the job trains on holds a record of {self.data}. It reads other "
                "data, or an old cache of its own, or --tokenizer is not its tokenizer."
            )
            error = replace(run.base, status="error", cause="other data", message=message)
            return [error], DataSummary(records=0, views=shown)
        policy = self.launcher.conditions.settings.policy
        found = scan.results(run.base, policy, any(map(is_chat, records[0].values())))
        if scan.chats.unread:
            self.inspection.not_checked(scan.chats.limit)
        if scan.fates.is_stream:
            self.inspection.not_checked("templates and cuts, since rows are cut from one stream")
        first_step = of_training(job, target="")
        is_joined = policy.cross_documents or any(r.cause == "unmarked documents" for r in found)
        attention = TOGETHER if is_joined else what_is_seen(job)
        steps = first_step.steps if first_step else ()
        self.inspection.trained.append(scan.what_is_trained(attention=attention, steps=steps))
        if unseen := np.count_nonzero(~scan.known):
            in_part = f"They are dropped, or come later. {_why_in_part(run)}"
            why = _HIDDEN if epoch.is_complete else in_part
            self.inspection.bar_a_pass(
                f"{unseen:,} of {len(records):,} records were not seen. {why}", run.base
            )
        first = int(scan.fates.seen.argmax()) + 1
        own = views.of_records(scan.views, found, self.rows, first)
        return found, replace(scan.summary(), views=(*own, *(() if self.rows else shown[:1])))

    def _without_records(
        self, run: ScaledRun, epoch: SeenRows, tokenizer: Any
    ) -> tuple[list[Result], DataSummary]:
        """Judge and count the segments, with no records to match them to."""
        segments = epoch.training.joined()
        knows_ends = tokenizer and epoch.has_labels
        ends = sorted(_endings(run, tokenizer, segments).turn) if knows_ends else []
        remedy = "" if self.data else ": give --data"
        self.inspection.not_checked(f"which records are cut, dropped or changed{remedy}")
        if not epoch.is_complete:
            count = epoch.training.count
            self.inspection.bar_a_pass(
                f"Only {count:,} batches were judged. {_why_in_part(run)}", run.base
            )
        elif self.data:
            self.inspection.bar_a_pass(
                "No row has a label, so no record of --data was judged.", run.base
            )
        if tokenizer is None:
            self.inspection.notes.append(f"Tokens are shown as ids. {_NO_TOKENIZER}")
        listing = Listing()
        listing.add(replace(segments, records=np.full_like(segments.records, -1)))
        trained = listing.trained(tokenizer, ends, is_complete=epoch.is_complete)
        self.inspection.trained.append(trained)
        lengths = Counter(segments.lengths.tolist())
        labels = int(segments.labelled.sum())
        summary = epoch.training.totals.summary(lengths, None, len(segments.tokens), labels)
        return record_findings.of_documents(segments, tokenizer, ends, run.base), summary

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
        self.inspection.announce(f"running it again, on {len(chosen):,} records")
        ranks = first.outcome.base.layout.world_size
        passes = 0 if first.reading else 2 * len(chosen)
        failed = "The job failed when it was run on the longest and the empty records."
        try:
            again = self.launcher.run(ranks, most_passes=passes, replaced=replaced)
        except CannotCheck as error:  # This system may give no private view of the files.
            self.inspection.bar_a_pass(f"{failed}\n{error}", first.base)
            return []
        epoch.add(again)
        if again.errors or not again.passes:
            why = again.refusal or "\n".join(again.errors) or "It trained on no batch."
            self.inspection.bar_a_pass(f"{failed}\n{why}", first.base)
            return []
        self.inspection.notes.append(
            f"The job was also run on {len(chosen):,} chosen records: the longest, the empty, and "
            "some of every shape."
        )
        went_round = passes and len(again.passes) >= passes
        is_whole = again.has_read_an_epoch or went_round or again.outcome.seen.ending.is_whole
        return chosen if is_whole else []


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
    if result.status == "passed" or result.cause == "unmarked documents":
        return result.rule in judged
    return result.status == "warned" and result.rule in broken & {*record_findings.BY_RECORD}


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
