"""Applies the rules to an observed job, and says why any of them could not be applied."""

from collections.abc import Iterable
from dataclasses import replace

from seqcheck.core.result import Result
from seqcheck.rules import documents_probed, dp_partition, gradient_matches, split_irrelevant
from seqcheck.rules.rule import RULES, Rule, all_rules
from seqcheck.rules.tally import Fault, Tally
from seqcheck.trace.replicas import listed
from seqcheck.trace.training import ObservedStep, Splits, Training

ON_TARGETS = (
    "padding-unsupervised", "no-cross-document-target", "shift-exactly-once", "supervision-exact",
    "one-terminator", "has-supervision",
)  # fmt: skip
ON_TOKENS = ("positions-correct", "tokens-conserved", "truncation-per-example")
ON_THE_JOB = ("dp-partition", "documents-isolated", "gradient-matches")
"""Any rule about a `Step` is applied too. Those about a batch's fields are not, since the
observer sees only the effect of the fields."""
OF_A_DATASET = (*ON_TARGETS, *ON_TOKENS, "dp-partition")
"""These do not hold for a job that trains on what it samples."""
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
}
_UNTRACED = "It needs the generated records: put {model} and {data} in the command."


def rules_named(ids: Iterable[str]) -> list[Rule]:
    return [RULES[id] for id in ids]


def results_for(
    tally: Tally, rule: str, base: Result, doubt: str, otherwise: str = ""
) -> list[Result]:
    """Return one rule's results.

    `doubt` says why it was applied only in part, and `otherwise` why it may not have applied at
    all.
    """
    results = tally.results_of(rule, base, _with_extent, doubt or otherwise)
    if doubt and results[0].status == "passed":
        results.append(replace(results[0], status="skipped", cause="in part", message=doubt))
    return results


def _with_extent(finding: Result, fault: Fault) -> Result:
    return replace(finding, extent=fault.extent(finding.cases))


def results_of(training: Training, base: Result) -> list[Result]:
    rules = (*ON_TARGETS, *ON_TOKENS, *ON_THE_JOB)
    tally = Tally()
    if obstacle := obstacle_in(training):
        return [result for rule in rules for result in results_for(tally, rule, base, obstacle)]
    # RL and DPO give some completions no weight, on purpose.
    on_targets = [r for r in ON_TARGETS if r != "has-supervision" or not training.unknown_loss]
    on_tokens = rules_named(ON_TOKENS)
    on_both = on_tokens + rules_named(on_targets)
    for each in training.batches:
        tally.judge([each.batch], on_both if each.seen.is_decoded else on_tokens)
    isolated = RULES["documents-isolated"]
    for step in training.steps:
        tally.judge([step], [isolated], len(documents_probed.probed_batches(step)))
        tally.judge([step], [rule for rule in all_rules() if rule is not isolated])
    for run, passes in training.excerpts:
        decoded = all(each.is_decoded for each in passes)
        tally.judge([run], on_both if decoded else on_tokens, len(passes))
    weighed = len(gradient_matches.weighed_steps(training))
    tally.judge([training], [RULES["gradient-matches"]], max(weighed, 1))
    tally.judge([training], [isolated], 0)
    tally.judge([training], rules_named(["dp-partition", "replicas-agree"]))
    doubts = dict.fromkeys(ON_TARGETS, _doubt_of_targets(training)) | {
        "documents-isolated": _doubt_of_attention(training),
        "gradient-matches": _doubt_of_weights(training),
        "dp-partition": _unseen(training) or _doubt_of_records(training),
        "replicas-agree": _unseen(training),
    }
    results: list[Result] = []
    for rule in dict.fromkeys([*rules, *tally.cases]):
        untraced = training.source is None and rule in _NEED_RECORDS
        otherwise = _UNTRACED if untraced else _NEEDS.get(rule, "It applied to no batch.")
        results += results_for(tally, rule, base, doubts.get(rule, ""), otherwise)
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
    """Return why no rule can be trusted on this job, or an empty string."""
    if training.steps:
        return ""
    return _unseen(training) or "No gradient reached a model that looks its tokens up in a table."


def _unseen(training: Training) -> str:
    if not training.unseen:
        return ""
    ranks = listed(list(map(str, training.unseen)))
    who = f"Ranks {ranks} were" if len(training.unseen) > 1 else f"Rank {ranks} was"
    return f"{who} not seen. For other machines, set TMPDIR to a folder that all of them share."


def _some(count: int, total: int, what: str) -> str:
    return f"The {what}" if count == total else f"In {count} of {total} cases the {what}"


def _doubt_of_targets(training: Training) -> str:
    passes = [each.seen for each in training.batches]
    unread = sum(each.unread for each in passes)
    if not unread:
        return ""
    total = sum(each.live.sum() for each in passes)
    why = next((each.doubt for each in passes if each.doubt), "several tokens fit equally well")
    which = "The targets" if unread == total else f"{unread} of {total} targets"
    return f"{which} could not be read: {why}."


def _doubt_of_attention(training: Training) -> str:
    probed = [each for each in training.batches if len(each.seen.probes) > 1]
    if not probed:
        return training.rerun_doubts.get("attention", "") or "Attention could not be probed."
    if not all(map(documents_probed.is_repeatable, probed)):
        return "The model gives another result when it is run again on the same input."
    if documents_probed.has_no_attention(probed):
        return "No position sees an earlier one, and the model seems to have no attention."
    return ""


def _doubt_of_weights(training: Training) -> str:
    if training.unseen:
        return _unseen(training)
    if training.unknown_loss:
        return (
            f"The weights were not judged: {training.unknown_loss}. "
            "Compare two splits with --vary, which works for any loss."
        )
    steps = [step for step in training.steps if training.whole or step.window.is_applied]
    if doubts := list(filter(None, map(_doubt_of_step, steps))):
        some = _some(len(doubts), len(steps), "update")
        return f"{some} could not be judged in full: {doubts[0]}."
    return training.rerun_doubts.get("gradient", "") if steps else "No optimizer step was seen."


def _doubt_of_step(step: ObservedStep) -> str:
    combination = step.combination
    is_unscaled = combination.factors and not (combination.knows_scale or step.window.is_by_hand)
    clipped = "it seems to be clipped by hand, which hides its scale" if is_unscaled else ""
    return step.doubt or combination.doubt or clipped


def _doubt_of_records(training: Training) -> str:
    used = dp_partition.record_uses(training)
    if not used or not used.stops_early:
        return ""
    missing = len(used.missing)
    what = "tokens" if used.by_token else "records"
    return f"The run ended with {missing} {what} unread. Let it train for a whole epoch."


def results_of_splits(splits: Splits, base: Result) -> list[Result]:
    tally = Tally()
    if obstacle := obstacle_in(splits.one) or obstacle_in(splits.other):
        return results_for(tally, SPLIT, base, obstacle)
    tally.judge([splits], [RULES[SPLIT]], len(split_irrelevant.comparable(splits)))
    why = split_irrelevant.obstacle(splits)
    return results_for(tally, SPLIT, base, "", f"The runs cannot be compared: {why}.")
