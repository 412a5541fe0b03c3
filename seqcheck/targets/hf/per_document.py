"""Runs each document of a step alone, and measures how far the trainer was from that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from seqcheck.core.observation import Array, Step, Tolerance
from seqcheck.targets.hf.recording import Forward, Weights, Window, backbone
from seqcheck.trace.source import Source
from seqcheck.trace.stage import Stage
from seqcheck.trace.traced import TracedBatch

LEARNING_RATE = 1 / 16
"""Of plain SGD, so that a step's gradient can be read off the weights under any engine."""
_NOTICEABLE = 1e-4


@dataclass
class Document:
    name: str
    tokens: Any
    targets: Any
    seen: Array
    """Its hidden states in the batch."""
    hidden: Any = None
    loss: Any = None
    """Its summed cross-entropy when run alone."""

    @property
    def count(self) -> int:
        return int((self.targets >= 0).sum())


Shares = list[tuple[str, Any]] | None
"""Each example's term in a step's loss, or None where the loss is undefined."""
Objective = Callable[[list[list[Document]], Source], Shares]


def cross_entropy(batches: list[list[Document]], source: Source) -> Shares:
    counts = [sum(document.count for document in batch) for batch in batches]
    if source.policy.loss == "token_mean":
        counts = [sum(counts)] * len(batches)
    else:
        counts = [count * len(batches) for count in counts]
    if not all(counts):
        return None
    return [
        (d.name, d.loss / n)
        for batch, n in zip(batches, counts, strict=True)
        for d in batch
        if d.count
    ]


def dpo(frozen: Any, beta: float) -> Objective:
    """The sigmoid DPO loss: a mean over each micro-batch's pairs, then over the micro-batches."""

    def objective(batches: list[list[Document]], source: Source) -> Shares:
        shares = []
        for batch in batches:
            half, odd = divmod(len(batch), 2)
            if odd or not half:
                return None
            with torch.no_grad():
                baseline = [_run(frozen, document)[1] for document in batch]
            gains = [
                before - document.loss for before, document in zip(baseline, batch, strict=True)
            ]
            for index in range(half):
                loss = -functional.logsigmoid(beta * (gains[index] - gains[half + index]))
                shares.append(
                    (
                        batch[index].name.removeprefix("the chosen side of "),
                        loss / half / len(batches),
                    )
                )
        return shares

    return objective


def measure(
    windows: Sequence[Window],
    source: Source,
    model: Any,
    objective: Objective | None,
    tolerance: Tolerance,
) -> Iterator[Step]:
    """`model` is a pristine copy of the trainer's. Its weights are overwritten."""
    forwards = [forward for window in windows for forward in window.forwards]
    stage = Stage("model_input", [[forward.arguments for forward in forwards]], source)
    if stage.unreadable:
        return
    traced = iter(zip(stage.batches, forwards, strict=True))
    for window in windows:
        batches = [_documents(*next(traced)) for _ in window.forwards]
        if not batches or not all(weight.isfinite().all() for weight in window.before.values()):
            continue
        model.load_state_dict(window.before, strict=False)  # tied weights are listed once
        documents = [document for batch in batches for document in batch]
        errors = []
        for document in documents:
            document.hidden, document.loss = _run(model, document)
            with torch.no_grad():
                off = _head(model)(document.hidden - torch.from_numpy(document.seen))
            errors.append(off.abs().amax(dim=-1).numpy())
        step = Step(
            documents=tuple(d.name for d in documents),
            logit_errors=tuple(errors),
            tolerance=tolerance,
        )
        # A leak or a foreign token changes the gradient too, and other rules name those.
        sound = all((off <= tolerance.logits).all() for off in errors) and not any(
            b.strays.size for b in stage.batches
        )
        shares = objective(batches, source) if objective and sound else None
        # Micro-batches that no step followed have a gradient of nothing.
        yield _with_gradient(step, shares, model, window) if shares else step


def _documents(batch: TracedBatch, forward: Forward) -> list[Document]:
    """Where the batch says what is predicted, that is taken as given: other rules judge it."""
    assert forward.hidden is not None
    hidden = forward.hidden.reshape(batch.tokens.size, -1)
    targets = batch.expected if batch.fields.predicts is None else batch.predicts
    return [
        Document(
            batch.document_name(index),
            torch.tensor(batch.tokens[cells]),
            torch.tensor(targets[cells]),
            hidden[cells],
        )
        for index, cells in enumerate(batch.documents())
        # A lone end token that is also the pad id could be any of the batch's end tokens.
        if not np.isin(batch.tokens[cells], batch.source.encoding.pad_ids).all()
    ]


def _head(model: Any) -> Any:
    return model.score if hasattr(model, "score") else model.get_output_embeddings()


def _run(model: Any, document: Document) -> tuple[Any, Any]:
    given = {"input_ids": document.tokens[None], "use_cache": False}
    if hasattr(model, "score"):
        return backbone(model)(**given)[0][0], None
    # The whole model runs, since some architectures scale or cap what the head returns.
    hidden: list[Any] = []
    with backbone(model).register_forward_hook(lambda *call: hidden.append(call[-1][0][0])):
        logits = model(**given).logits[0]
    return hidden[0], functional.cross_entropy(logits, document.targets, reduction="sum")


def _with_gradient(step: Step, shares: list[tuple[str, Any]], model: Any, window: Window) -> Step:
    names, parameters = zip(*model.named_parameters(), strict=True)

    def gradient(loss: Any) -> Array:
        parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return _flat(dict(zip(names, parts, strict=True)), names)

    total: Any = sum(share for _, share in shares)
    expected = gradient(total)
    found = (
        _flat(window.before, names) - _flat(window.after or window.before, names)
    ) / LEARNING_RATE
    # Where the terms cancel, what is left is rounding, and a ratio to it means nothing.
    scale = max(float(np.linalg.norm(expected)), 0.05)
    error = float(np.linalg.norm(found - expected)) / scale
    step = replace(
        step, loss=window.loss, expected_loss=float(total.detach()), gradient_error=error
    )
    if not _NOTICEABLE < error < np.inf:
        return step
    by_example: dict[str, Array] = {}
    for name, share in shares:
        by_example[name] = by_example.get(name, 0) + gradient(share)
    # An example with no gradient of its own says nothing about its weight.
    by_example = {n: g for n, g in by_example.items() if np.linalg.norm(g) > _NOTICEABLE * scale}
    if not by_example:
        return replace(step, unexplained=error)
    basis = np.stack(list(by_example.values()), axis=1)
    factors = 1 + np.linalg.lstsq(basis, found - expected, rcond=1e-6)[0]
    unexplained = float(np.linalg.norm(basis @ factors - found)) / scale
    return replace(
        step, weights=dict(zip(by_example, factors.tolist(), strict=True)), unexplained=unexplained
    )


def _flat(weights: Weights, names: Sequence[str]) -> Array:
    flat: Array = torch.cat([weights[name].flatten() for name in names]).double().numpy()
    return flat
