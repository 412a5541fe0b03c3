"""Applies the rules to an observed job, and says why any of them could not be applied."""

from collections.abc import Iterable
from dataclasses import replace

from seqcheck.command import doubts
from seqcheck.command.doubts import obstacle_in
from seqcheck.core.result import IN_PART, Result
from seqcheck.rules import documents_probed, gradient_matches, split_irrelevant
from seqcheck.rules.rule import RULES, Rule, all_rules
from seqcheck.rules.tally import Fault, Tally
from seqcheck.trace.training import Splits, Training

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
    "truncation-per-example": "Lower the command's limit, and declare it: --set max_length=8.",
}
"""How to make a rule apply. For the others, the job has nothing that they are about."""
_IF_THEY_APPLY = ("replicas-agree", "order-follows-seed", "resume-is-suffix", "evaluation-held-out")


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
        results.append(replace(results[0], status="skipped", cause=IN_PART, message=doubt))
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
    on_the_whole = ("dp-partition", "one-terminator", "tokens-conserved", *_IF_THEY_APPLY)
    tally.judge([training], rules_named(on_the_whole))
    in_doubt = dict.fromkeys(ON_TARGETS, doubts.of_targets(training)) | {
        "documents-isolated": doubts.of_attention(training),
        "gradient-matches": doubts.of_weights(training),
        "dp-partition": doubts.of_ranks(training) or doubts.of_records(training),
        "replicas-agree": doubts.of_ranks(training),
    }
    results: list[Result] = []
    for rule in dict.fromkeys([*rules, *tally.cases]):
        untraced = not (training.source or training.named) and rule in _NEED_RECORDS
        otherwise = doubts.UNTRACED if untraced else _NEEDS.get(rule, "")
        results += results_for(tally, rule, base, in_doubt.get(rule, ""), otherwise)
    return [_with_hint(result, training) for result in results]


def _with_hint(result: Result, training: Training) -> Result:
    if (result.rule, result.cause) == ("supervision-exact", "trained") and training.source:
        hint = " If every token is meant to be trained on, declare it: --set supervise=all."
        return replace(result, message=result.message + hint)
    answers = training.source and max(len(row.messages) for row in training.source.rows) // 2
    if (result.rule, result.cause) == ("tokens-conserved", "lost") and (answers or 0) > 1:
        hint = " If the template puts no end token between turns, leave them out: --set turns=1."
        return replace(result, message=result.message + hint)
    return result


def results_of_splits(splits: Splits, base: Result) -> list[Result]:
    tally = Tally()
    if obstacle := obstacle_in(splits.one) or obstacle_in(splits.other):
        return results_for(tally, SPLIT, base, obstacle)
    tally.judge([splits], [RULES[SPLIT]], len(split_irrelevant.comparable(splits)))
    why = split_irrelevant.obstacle(splits)
    return results_for(tally, SPLIT, base, "", f"The runs cannot be compared: {why}.")
