"""The segments that a job was seen to train on, from its loader or else from its model."""

from dataclasses import dataclass, field
from typing import Any

from seqcheck.preflighting.command import batches
from seqcheck.preflighting.command.batches import Segments
from seqcheck.preflighting.command.launching import ScaledRun


@dataclass
class SeenRows:
    training: Segments
    evaluation: Segments
    is_complete: bool = False
    """It holds every row of one epoch."""
    has_labels: bool = True
    """False if the model scores whole sequences."""
    last_batches: set[int] = field(default_factory=set)
    """Each rank's last batch, which a sampler may fill up with repeats."""
    left_out: int = 0
    """The rows that the sampler leaves out of this epoch. A later one may draw them."""

    @classmethod
    def of(cls, run: ScaledRun, tokenizer: Any) -> "SeenRows":
        epoch = cls(Segments(tokenizer), Segments(tokenizer))
        epoch.has_labels = not batches.scores_sequences(run.passes)
        epoch.add(run)
        epoch.is_complete = run.has_read_an_epoch
        return epoch

    def add(self, run: ScaledRun) -> None:
        if not run.reading:
            for each in run.passes:
                self.training.add([batches.of_pass(each)])
            return
        for loader in run.loaders:
            self.training.add_file(run.file(loader["training"]), run.reading)
            self.last_batches.add(self.training.count - 1)
            for name in loader["evaluation"]:
                self.evaluation.add_file(run.file(name), run.reading)
        for loader in run.loaders:
            if "left_out" in loader:
                before = self.training.count
                self.training.add_file(run.file(loader["left_out"]), run.reading, is_counted=False)
                self.left_out += self.training.count - before
