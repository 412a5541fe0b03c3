"""Rules on what a trainer evaluates, and on what it reports."""

from collections import Counter
from math import isclose, isnan

from seqcheck.core.spec import Observes
from seqcheck.core.step import Evaluation, Step
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, first_of, in_records
from seqcheck.trace.dataset import Overlap
from seqcheck.trace.run import Run
from seqcheck.trace.table import lines


@rule(
    "evaluation-counts-once",
    "model",
    needs="It needs a cross-entropy or sigmoid DPO loss, and --set do_eval=true.",
    reads=Observes.EVALUATION,
    when=lambda step: step.evaluation,
)
def evaluation_counts_once(step: Step) -> Violations:
    """Evaluation counts each example once, whatever the batch size and the ranks.

    Runs and checkpoints are compared by their evaluation loss. A mean of the batches' means moves
    with the batch size, and so does one that counts what was repeated to fill the last batch. Those
    only warn. A loss that no weighting of the batches gives is a failure.
    """
    assert isinstance(step.evaluation, Evaluation)
    loss = step.evaluation.loss
    due = step.evaluation.expected_loss
    means = step.evaluation.means
    tolerance = step.tolerance.gradient
    if isclose(loss, due, rel_tol=tolerance, abs_tol=2e-4):
        return
    known = [mean for mean in means if mean is not None]
    # A batch with no label has a mean of 0 or of NaN.
    least = min(known) if None not in means else 0.0
    is_a_mean = least * (1 - tolerance) <= loss <= max(known) * (1 + tolerance)
    is_a_mean |= None in means and isnan(loss)
    message = f"The evaluation loss is {loss:.4f}. Counting each example once, it is {due:.4f}."
    if is_a_mean:
        message += " It depends on how the examples fall into batches."
    cells = ["-" if mean is None else f"{mean:.4f}" for mean in means[:8]]
    table = lines({"batch": range(len(cells)), "its own loss": cells})
    violation = Violation("batch means" if is_a_mean else "loss", message, table, is_a_mean)
    error = abs(loss - due) / max(due, 0.2)
    yield violation.measuring("evaluation error", Bound("at most", tolerance), error)


@evaluation_counts_once.also(when=lambda run: run.first.metric_labels is not None)
def _metrics_get_each_target_once(run: Run) -> Violations:
    given = Counter(run.first.metric_labels)
    source = run.source
    targets = source.tokens[run.final.trained & ~source.special].tolist()
    if token := first_of(token for token in targets if given[token] != 1):
        message = (
            f"compute_metrics is given the target {source.name_of(token)} {given[token]} times."
        )
        violation = Violation("repeated" if given[token] else "lost", message, token=token)
        yield violation.measuring("metric count", 1, given[token])


# It needs a user's own datasets, and so takes no part in the search.
@rule("evaluation-held-out", "loader", reads=Observes(0), warning=True)
def evaluation_held_out(overlap: Overlap) -> Violations:
    """No record of the evaluation data is in the training data.

    The loss on such records measures memory, and makes an overfitted checkpoint look best. Records
    are compared by their tokens, so a reworded copy is not found.
    """
    text = "they are in the training data too, so the evaluation loss will look better than it is."
    if overlap.is_drawn:
        text = "they occur more than once, so test_split_size may put copies on both sides."
    yield from in_records(overlap.flags, "repeated" if overlap.is_drawn else "overlap", text)
