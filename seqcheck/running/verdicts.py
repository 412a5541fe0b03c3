"""Applies the rules to an observed job, and says why any of them could not be applied."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from seqcheck.core.known_findings import Known
from seqcheck.core.result import Extent, Result
from seqcheck.rules import training_attention, training_records, training_splits, training_weights
from seqcheck.rules.judge import applied
from seqcheck.rules.rule import RULES
from seqcheck.rules.violation import Violation
from seqcheck.trace.training import Splits, Training

ON_TARGETS = (
    "padding-unsupervised", "no-cross-document-target", "shift-exactly-once", "supervision-exact",
    "one-terminator", "has-supervision",
)  # fmt: skip
ON_TOKENS = ("positions-correct", "tokens-conserved", "truncation-per-example")
ON_THE_JOB = ("dp-partition", "documents-isolated", "gradient-matches")
"""The rules that are left out judge a batch's fields. Of a command, only their effect counts."""
SPLIT = "split-irrelevant"
_NEED_RECORDS = (
    "supervision-exact", "tokens-conserved", "truncation-per-example", "one-terminator",
    "dp-partition",
)  # fmt: skip
_NEEDS = {
    "padding-unsupervised": "No batch had padding.",
    "no-cross-document-target": "No batch held two documents.",
    "positions-correct": "The model was given no position_ids, so it counted them itself.",
    "truncation-per-example": "Lower the command's limit, and declare it: --set max_length=8.",
    "has-supervision": "It needs examples that are not split or wrapped.",
    "dp-partition": "It needs examples that are not split or wrapped.",
}
_UNTRACED = "It needs the generated records: put {model} and {data} in the command."


class Tally:
    """The verdicts on pieces of evidence, as one result for each finding or rule."""

    def __init__(self, base: Result) -> None:
        self._base, self.cases = base, Counter[str]()
        self._found: dict[str, dict[str, Violation]] = {}
        self._sizes: dict[tuple[str, str], list[float]] = {}
        """For each rule and cause, of every violation."""

    def judge(self, piece: object, rules: Iterable[str], cases: int = 1) -> None:
        checks = list(applied([piece], [RULES[rule] for rule in rules]))
        self.cases.update(dict.fromkeys((rule for rule, _ in checks), cases))
        for rule, violations in checks:
            for violation in violations:
                self._found.setdefault(rule, {}).setdefault(violation.cause, violation)
                self._sizes.setdefault((rule, violation.cause), []).append(violation.size)

    def results(self, rule: str, doubt: str, otherwise: str = "") -> Iterator[Result]:
        """`doubt` says why the rule was not applied to all that it could have been."""
        base = replace(self._base, rule=rule, cases=self.cases[rule])
        for found in self._found.get(rule, {}).values():
            sizes = self._sizes[rule, found.cause]
            yield replace(
                base,
                status="warned" if found.warning else "failed",
                cause=found.cause,
                message=found.message,
                table=found.table,
                extent=Extent(share=len(sizes) / base.cases, least=min(sizes), most=max(sizes)),
            )
        if not base.cases:
            yield replace(base, status="inconclusive", message=doubt or otherwise)
        elif rule not in self._found:
            yield base
            if doubt:
                yield replace(base, status="skipped", cause="in part", message=doubt)


def results_of(training: Training, base: Result) -> list[Result]:
    rules = (*ON_TARGETS, *ON_TOKENS, *ON_THE_JOB)
    tally = Tally(base)
    if obstacle := obstacle_in(training):
        return [result for rule in rules for result in tally.results(rule, obstacle)]
    # RL and DPO give some completions no weight, on purpose.
    on_targets = [r for r in ON_TARGETS if r != "has-supervision" or not training.unknown_loss]
    for each in training.batches:
        tally.judge(each.batch, [*ON_TOKENS, *(on_targets if each.seen.is_decoded else ())])
        tally.judge(each, ["documents-isolated"])
    for run, passes in training.excerpts:
        decoded = all(each.is_decoded for each in passes)
        tally.judge(run, [*ON_TOKENS, *(on_targets if decoded else ())], len(passes))
    weighed = len(training_weights.weighed_steps(training))
    tally.judge(training, ["gradient-matches"], max(weighed, 1))
    tally.judge(training, ["dp-partition"])
    doubts = dict.fromkeys(ON_TARGETS, _doubt_of_targets(training)) | {
        "documents-isolated": _doubt_of_attention(training),
        "gradient-matches": _doubt_of_weights(training),
        "dp-partition": _doubt_of_records(training),
    }
    results: list[Result] = []
    for rule in rules:
        untraced = training.source is None and rule in _NEED_RECORDS
        otherwise = _UNTRACED if untraced else _NEEDS.get(rule, "It applied to no batch.")
        results += tally.results(rule, doubts.get(rule, ""), otherwise)
    return [_with_hint(result, training) for result in results]


def _with_hint(result: Result, training: Training) -> Result:
    if (result.rule, result.cause) == ("supervision-exact", "trained") and training.source:
        hint = " If prompts are meant to be trained on, declare it: --set supervise=all."
        return replace(result, message=result.message + hint)
    answers = training.source and max(len(row.messages) for row in training.source.rows) // 2
    if (result.rule, result.cause) == ("tokens-conserved", "lost") and (answers or 0) > 1:
        hint = " If the template puts no end token between turns, leave them out: --set turns=1."
        return replace(result, message=result.message + hint)
    return result


def obstacle_in(training: Training) -> str:
    """Why no rule can be trusted."""
    if any(each.seen.tensor_parallel for each in training.batches):
        return "The model is split by tensor parallelism, which the observer cannot read."
    lookups = [any(window.passes for window in process.windows) for process in training.job]
    if any(lookups) and not all(lookups):
        return (
            "Some ranks took a backward pass and looked up no token, as under pipeline "
            "parallelism, which the observer cannot read."
        )
    if not any(lookups):
        return "No gradient reached a model that looks its tokens up in an nn.Embedding."
    return ""


def _some(count: int, total: int, what: str) -> str:
    return f"The {what}" if count == total else f"In {count} of {total} cases the {what}"


def _doubt_of_targets(training: Training) -> str:
    unread = [each.seen for each in training.batches if not each.seen.is_decoded]
    if not unread:
        return ""
    why = unread[0].doubt or "several tokens fit the gradient equally well"
    return f"{_some(len(unread), len(training.batches), 'targets')} could not be read: {why}."


def _doubt_of_attention(training: Training) -> str:
    probed = [each for each in training.batches if each.seen.probes]
    if not probed:
        return (
            "The model could not be run again. One module must hold the embedding and the layers, "
            "keep the embedding's width, and be given no cache."
        )
    if not all(map(training_attention.is_repeatable, probed)):
        return "The model gives another result when it is run again on the same input."
    return ""


def _doubt_of_weights(training: Training) -> str:
    if training.unknown_loss:
        return (
            f"The weights were not judged: {training.unknown_loss}. "
            "Compare two splits with --vary, which works for any loss."
        )
    steps = [step for step in training.steps if training.whole or step.window.applied]
    doubts = [doubt for step in steps if (doubt := step.doubt or step.combination.doubt)]
    if not doubts:
        return "" if steps else "No optimizer step was seen."
    return f"{_some(len(doubts), len(steps), 'update')} could not be judged in full: {doubts[0]}."


def _doubt_of_records(training: Training) -> str:
    if not training_records.has_whole_records(training) or not training_records.stops_early(
        training
    ):
        return ""
    missing = len(training_records.missing_records(training))
    return f"The run ended with {missing} records unread. Let it train for a whole epoch."


def results_of_splits(splits: Splits, base: Result) -> list[Result]:
    tally, trainings = Tally(base), (splits.one, splits.other)
    if obstacle := obstacle_in(splits.one) or obstacle_in(splits.other):
        return list(tally.results(SPLIT, obstacle))
    tally.judge(splits, [SPLIT], len(training_splits.comparable(splits)))
    why = training_splits.obstacle(*(training.steps[0] for training in trainings))
    return list(tally.results(SPLIT, "", f"The runs cannot be compared: {why}."))


def with_known(results: Sequence[Result], known: Sequence[Known]) -> list[Result]:
    """Marks the findings that were accepted, and adds a result for each that is gone."""
    marked = []
    for result in results:
        entries = [k for k in known if k.is_about(result) and k.rule == result.rule]
        same = [entry for entry in entries if entry.cause == result.cause]
        marked.append(_as_accepted(result, same) if result.is_finding and same else result)
        for entry in entries if result.status == "passed" else ():
            message = "This known finding no longer shows. Remove it with `seqcheck accept`."
            gone = replace(result, cause=entry.cause, reason=entry.reason, message=message)
            marked.append(replace(gone, known=True, stale=True))
    return marked


def _as_accepted(finding: Result, entries: Sequence[Known]) -> Result:
    for entry in entries:
        if not entry.extent or not finding.extent or entry.extent.covers(finding.extent):
            return replace(finding, known=True, reason=entry.reason)
    note = (
        f"A known finding has grown. It was accepted {_spelt(entries[0].extent)}, "
        f"and now shows {_spelt(finding.extent)}."
    )
    return replace(finding, grown=True, message=f"{finding.message}\n{note}")


def _spelt(extent: Extent | None) -> str:
    assert extent is not None
    ends = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (extent.least, extent.most)))
    size = "" if ends == "1" else f" with a size of {ends}"
    return f"in {extent.share:.0%} of cases{size}"
