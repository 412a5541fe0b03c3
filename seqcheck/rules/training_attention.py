"""`documents-isolated` on an observed job: which positions moved when others were disturbed."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.boundaries import run_together_hint
from seqcheck.rules.model import documents_isolated
from seqcheck.rules.violation import Violation, at, first
from seqcheck.trace.events import Probe
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.training import MicroBatch


def _tolerance(each: MicroBatch) -> float:
    """How far rounding may move a hidden state, as a share of its norm."""
    return 0.05 if each.seen.is_half else 1e-3


def _judged(each: MicroBatch) -> Array:
    """Only what is trained matters. Padding that is trained is another rule's business."""
    return np.asarray(each.live & (each.documents >= 0))


def is_repeatable(each: MicroBatch) -> bool:
    """Whether a replay with nothing disturbed gave what the real pass gave."""
    control = each.seen.probes[0].moved.ravel()
    return bool((control[_judged(each)] <= _tolerance(each) / 2).all())


def _may_move(each: MicroBatch, probe: Probe) -> Array:
    """Whether a disturbed cell is the cell itself, or before it in its document."""
    cells, documents = np.arange(each.documents.size), each.documents
    earliest = np.full(documents.max() + 2, cells.size)
    disturbed = np.flatnonzero(probe.cells)
    np.minimum.at(earliest, documents[disturbed], disturbed)
    return np.asarray(cells >= earliest[documents])


def is_probed(each: MicroBatch) -> bool:
    probes = [probe for probe in each.seen.probes if probe.cells.any()]
    tested = any((_judged(each) & ~_may_move(each, probe)).any() for probe in probes)
    return tested and is_repeatable(each)


@documents_isolated.also(when=is_probed)
def _moves_with_its_own_past_alone(each: MicroBatch) -> Iterator[Violation]:
    batch, documents = each.batch, each.documents
    for probe in each.seen.probes[1:]:
        moved, disturbed = probe.moved.ravel(), probe.cells.ravel()
        may_move = _may_move(each, probe)
        lines = {
            "disturbed": np.where(disturbed, "x", "."),
            "moved by": np.array([f"{share:.0%}" for share in moved]),
        }
        for cell in first(_judged(each) & ~may_move & (moved > _tolerance(each))):
            row = np.flatnonzero(
                disturbed & (np.arange(moved.size) // batch.width == cell // batch.width)
            )
            earlier = row[row < cell]
            if not earlier.size:
                cause, what = (
                    ("future", "the tokens after it") if row.size else ("leak", "another row")
                )
            elif (documents[earlier] < 0).all():
                cause, what = "padding", "the padding before it"
            else:
                cause, what = "leak", "the document before it"
            message = f"In step {each.step}, {batch.name(cell)} is trained, and attends to {what}."
            if cause == "leak" and isinstance(batch, TracedBatch):
                message += run_together_hint(batch)
            yield at(batch, cell, cause, message, show="position", lines=lines)
        # A model of the user's may have a window, or no attention at all.
        if isinstance(batch, TracedBatch) and each.seen.model:
            blind = _judged(each) & may_move & ~disturbed
            for document in np.unique(documents[blind]):
                own = blind & (documents == document)
                if moved[own].max() < 1e-7:
                    cell = first(own)[0]
                    source = first(disturbed & (documents == document))[0]
                    message = (
                        f"In step {each.step}, {batch.name(cell)} is trained, and cannot attend to "
                        f"{batch.name(source)}, which is before it in its document."
                    )
                    yield at(batch, cell, "blind", message, show="position", lines=lines)
