"""Why a rule could be applied to an observed job only in part. Each gives a sentence, or ""."""

from seqcheck.command.gradient_reruns import MOST_QUIET_STEPS
from seqcheck.core.explain import listed
from seqcheck.rules import documents_probed
from seqcheck.rules.records_of_a_job import unread
from seqcheck.trace.combination import OVERFLOWED
from seqcheck.trace.training import ObservedStep, Training

UNTRACED = "It needs the generated records: put {model} and {data} in the command."
NO_ATTENTION = "No position sees an earlier one, and the model seems to have no attention."
_NO_GRADIENT = 1e-6
_CLIPPED = "it seems to be clipped by hand, which hides its scale"


def obstacle_in(training: Training) -> str:
    """Return why no rule can be trusted on this job."""
    if training.steps:
        return ""
    return of_ranks(training) or "No gradient reached a model that looks its tokens up in a table."


def of_ranks(training: Training) -> str:
    if not training.unseen:
        return ""
    ranks = listed(training.unseen)
    who = f"Ranks {ranks} were" if len(training.unseen) > 1 else f"Rank {ranks} was"
    return f"{who} not seen. For other machines, set TMPDIR to a folder that all of them share."


def of_targets(training: Training, *, first_epoch: bool = False) -> str:
    """A model that has learnt its records may hide their labels, after the `first_epoch`."""
    passes = [each.seen for each in training.batches]
    if first_epoch:
        passes = training.excerpts[0][1] if training.excerpts else passes
        passes = [each for each in passes if not each.may_have_overflowed] or passes
    count = sum(each.unread for each in passes)
    if not count:
        return ""
    total = sum(each.live.sum() for each in passes)
    why = next((each.doubt for each in passes if each.doubt), "several tokens fit equally well")
    which = "The targets" if count == total else f"{count} of {total} targets"
    return f"{which} could not be read: {why}."


def of_attention(training: Training) -> str:
    probed = [each for each in training.batches if len(each.seen.probes) > 1]
    if not probed:
        return training.rerun_doubts.get("attention", "") or "Attention could not be probed."
    if not all(map(documents_probed.is_repeatable, probed)):
        return "The model gives another result when it is run again on the same input."
    return NO_ATTENTION if documents_probed.has_no_attention(probed) else ""


def of_weights(training: Training) -> str:
    if training.unseen:
        return of_ranks(training)
    source = training.source
    if not training.unknown_loss:
        return of_updates(training) or training.rerun_doubts.get("gradient", "")
    if source and source.case.kind != "sft" and not training.intent.has_any_loss:
        why = "Only the signs and the pairing of the weights were judged."
    else:
        why = f"The weights were not judged: {training.unknown_loss}."
    return f"{why} Compare two splits with --vary, which works for any loss."


def of_updates(training: Training, *, only_grave: bool = False) -> str:
    """With `only_grave`, leave out steps that overflowed, or whose passes are known to add up."""
    facts = training.replicas.facts.values()
    sizes = [each["largest_gradient"] for each in facts if "largest_gradient" in each]
    if max(sizes, default=1) < _NO_GRADIENT:
        return (
            "The gradient is all but zero, so nothing is learnt. If the teacher is the student "
            "itself, give it as {teacher}."
        )
    steps = [step for step in training.steps if training.whole or step.window.is_applied]
    if not steps:
        return "No optimizer step was seen."
    steps = steps[:MOST_QUIET_STEPS] if only_grave else steps
    found = list(filter(None, (_of_step(step, only_grave) for step in steps)))
    if not found:
        return ""
    where = "The update" if len(found) == len(steps) else f"{len(found)} of {len(steps)} steps"
    return f"{where} could not be judged in full: {found[0]}."


def _of_step(step: ObservedStep, only_grave: bool) -> str:
    combination = step.combination
    is_scaled = combination.knows_scale or step.window.is_by_hand
    if not only_grave:
        is_hidden = combination.factors and not is_scaled
        return step.doubt or combination.doubt or (_CLIPPED if is_hidden else "")
    if combination.doubt == OVERFLOWED or combination.unequal or not step.label_weights.any():
        return ""
    return combination.doubt or ("" if is_scaled or combination.fault else _CLIPPED)


def of_records(training: Training) -> str:
    left = unread(training)
    return left and f"The run ended with {left} unread. Let it train for a whole epoch."
