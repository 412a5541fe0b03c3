"""One plain function for each quantity that a violation can name, with `_` for its spaces.

A script pastes one. It reads the quantity off what the recipe recorded, and returns its value at
each place. Its parameters are filled by name, in `making._argument`.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from seqcheck.exact.gradients import gradient_distance
from seqcheck.targets.recipe import Record

Batch = dict[str, Any]
Batches = list[Batch]
Passes = list[list[dict[str, Any]]]
"""For each rank, the passes over a loader that it recorded."""
Compared = Iterable[dict[str, Any]]
"""Each optimizer step, against its documents run alone. Megatron's recipe records this, and
`compared_steps` makes it from what a trainer's recipe records."""


def batches_of(ranks: list[Record], stage: str, of: list[int], index: int | None = None) -> Any:
    """Return the batches of the ranks in `of`, or only each rank's batch of that index."""
    return [
        {key: value for key, value in batch.items() if value is not None}
        for rank in of
        for number, batch in enumerate(getattr(ranks[rank], stage))
        if index in (None, number)
    ]


def across_pipelines(ranks: list[Record], ends: list[tuple[int, int]]) -> Batches:
    """Return the tokens of each pipeline's first stage, with the labels of its last stage."""
    joined = []
    for pair in ends:
        first, *_, last = batches_of(ranks, "model_input", list(pair))
        joined.append(last | {k: first[k] for k in first.keys() - {"labels", "loss_mask"}})
    return joined


def grids(batches: Batches) -> Iterator[tuple[Any, Batch]]:
    """Yield each grid of token ids, with its fields. The sides of a pair may have a grid each."""
    megatron = ("tokens", "chosen_tokens", "rejected_tokens")
    for batch in batches:
        for key in batch:
            if key.endswith("input_ids") or key in megatron:
                side = key.removesuffix("input_ids").removesuffix("tokens")
                fields = {k.removeprefix(side): v for k, v in batch.items() if k.startswith(side)}
                yield np.atleast_2d(batch[key]), fields


def at_token(
    read: Callable[..., Any], batches: Batches, token: int, cell: tuple[int, int] | None = None
) -> Any:
    """Return what `read` gives for each cell that holds the token, or only for `cell`."""
    found = []
    for ids, fields in grids(batches):
        values = np.broadcast_to(read(ids, fields), ids.shape).tolist()
        found += [values[r][c] for r, c in np.argwhere(ids == token) if cell in (None, (r, c))]
    return found


def target(ids: Any, fields: Batch) -> Any:
    """Return the id that each token is trained to predict, or -100."""
    labels = np.atleast_2d(fields.get("shift_labels", fields.get("labels", ids)))
    labels = np.where(fields.get("loss_mask", 1), labels, -100)
    if "shift_labels" not in fields:
        labels = np.where(fields.get("completion_mask", 1), labels, -100)
    if "shift_labels" in fields or "tokens" in fields:  # Megatron's labels come shifted too.
        return labels
    return np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=-100)


def position(ids: Any, fields: Batch) -> Any:
    """Return each token's position. A model that is given no positions counts from 0."""
    return fields.get("position_ids", np.arange(ids.shape[1]))


def previous_token(ids: Any, fields: Batch) -> Any:
    return np.hstack([np.full((len(ids), 1), None), ids[:, :-1]])


def next_token(ids: Any, fields: Batch) -> Any:
    return np.hstack([ids[:, 1:], np.full((len(ids), 1), None)])


def mask(ids: Any, fields: Batch) -> Any:
    """Return 1 for each token that attention sees, and 0 for the others."""
    given = np.asarray(fields.get("attention_mask", []))
    return (given != 0).astype(int) if given.shape == ids.shape else np.ones_like(ids)


def count(batches: Batches, token: int) -> list[int]:
    """Return how often the batches hold the token. A negative id counts even under a mask."""
    return [sum(seen or token < 0 for seen in at_token(mask, batches, token))]


def targets(batches: Batches, document: tuple[int, ...]) -> list[int]:
    """Return the number of labels in the document, for each place where a row holds it."""
    found = []
    size = len(document)
    for ids, fields in grids(batches):
        trained = target(ids, fields) != -100
        for row, start in np.argwhere(ids == document[0]):
            if tuple(ids[row, start : start + size]) == document:
                found.append(int(trained[row, start : start + size - 1].sum()))
    return found


def shape(batches: Batches, field: str) -> list[Any]:
    return [list(np.shape(batch[field])) for batch in batches]


def dtype(batches: Batches, field: str) -> list[str]:
    return ["int" if np.asarray(b[field]).dtype.kind in "iu" else "float" for b in batches]


def width(batches: Batches, field: str) -> list[int]:
    return [np.shape(batch[field])[-1] for batch in batches]


def allocation(batches: Batches, field: str) -> list[int]:
    """Return the number of elements in the storage behind the tensor."""
    return [b[field].untyped_storage().nbytes() // b[field].element_size() for b in batches]


def value(batches: Batches, field: str) -> list[Any]:
    arrays = [np.asarray(batch[field]) for batch in batches]
    return [(array.max() if field.startswith("max_") else array).tolist() for array in arrays]


def presence(batches: Batches, field: str) -> list[bool]:
    return [field in batch for batch in batches]


def document_start(batches: Batches, field: str, row: int, column: int) -> list[bool]:
    """Return whether the field starts a document at that cell."""
    found = []
    for ids, fields in grids(batches):
        values = np.atleast_2d(fields[field]).tolist()
        own = values[row % len(values)]
        if field.startswith("cu_"):  # One list of offsets may run through all rows.
            found.append(column + (row * ids.shape[1] if len(values) == 1 else 0) in own)
        else:
            step = 1 if field == "position_ids" else 0
            found.append(column == 0 or own[column] != own[column - 1] + step)
    return found


def real_rows(batch: Batch, pad: int) -> list[list[int]]:
    rows = []
    for ids, fields in grids([batch]):
        masked = np.shape(fields.get("attention_mask", [])) == ids.shape
        real = mask(ids, fields) == 1 if masked else ids != pad
        rows += [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
    return rows


def pair(batches: Batches, row: int, pad: int) -> list[Any]:
    """Return a chosen row and its rejected row, which lies half the batch further down."""
    return [rows[row :: len(rows) // 2] for rows in (real_rows(batch, pad) for batch in batches)]


def label(batches: Batches, row: int) -> list[bool]:
    return [bool(batch["label"][row]) for batch in batches]


def emptiest_rows(batches: Batches, pad: int) -> list[int]:
    """Return the number of tokens in the two emptiest rows together."""
    lengths = [sorted(map(len, real_rows(batch, pad))) for batch in batches]
    return [sum(rows[:2]) for rows in lengths if len(rows) > 1]


def contents(batch: Batch) -> Batch:
    return {key: np.asarray(array).tolist() for key, array in batch.items()}


def peer_value(ranks: list[Record], stage: str, peers: list[Any], field: str) -> list[Any]:
    """Return what each of two peers holds of the field, or of every field that both have."""
    found = []
    for pair in peers:
        ours, theirs = (map(contents, batches_of(ranks, stage, [rank])) for rank in pair)
        for a, b in zip(ours, theirs, strict=True):
            found += [(a.get(key), b.get(key)) for key in ([field] if field else a.keys() & b)]
    return found


def repeatability(ranks: list[Record], unused: list[Record]) -> list[Any]:
    """Return the batches and side effects after other calls, each with that of a first call."""
    used = ranks[0]
    first = [contents(batch) for batch in unused[0].collated]
    found = [([contents(batch) for batch in used.collated], first), (used.side_effect, None)]
    return found + [([contents(batch)], first) for batch in used.collated_later]


def whole_epochs(passes: Passes, seed: int = 0, rerun: bool = False) -> list[Any]:
    """Return each rank's batches of example numbers, for each whole epoch of one loader."""

    def is_wanted(seen: dict[str, Any]) -> bool:
        loader = seen.get("seed", 0), seen.get("rerun", False)
        return loader == (seed, rerun) and seen.get("skipped") is None

    by_rank = [[seen["batches"] for seen in own if is_wanted(seen)] for own in passes]
    return list(zip(*by_rank, strict=True))


def examples_drawn(passes: Passes, epoch: int) -> list[int]:
    return [index for own in whole_epochs(passes)[epoch] for batch in own for index in batch]


def examples_seen(passes: Passes, epoch: int) -> list[int]:
    return [len(set(examples_drawn(passes, epoch)))]


def repeated_examples(passes: Passes, epoch: int) -> list[int]:
    drawn = examples_drawn(passes, epoch)
    return [len(drawn) - len(set(drawn))]


def length(passes: Passes) -> list[Any]:
    """Return the number of batches in each pass, with the loader's len()."""
    whole = [seen for own in passes for seen in own if seen.get("skipped") is None]
    return [(len(s["batches"]), s["promised"]) for s in whole if s.get("promised") is not None]


def step_spread(passes: Passes, epoch: int) -> list[int]:
    """Return the most steps that a rank takes, less the fewest. An empty batch is no step."""
    steps = [sum(len(batch) > 0 for batch in own) for own in whole_epochs(passes)[epoch]]
    return [max(steps) - min(steps)]


def updates(passes: Passes, epoch: int) -> list[int]:
    """Return each rank's number of optimizer steps in that epoch."""
    return [own[epoch]["updates"] for own in passes]


def all_updates(passes: Passes) -> list[int]:
    return [sum(seen["updates"] for seen in own) for own in passes]


def weight_error(passes: Passes) -> list[float]:
    """Return how far each resumed run's weights end from those of the uninterrupted run."""
    errors = [seen.get("weight_error") for own in passes for seen in own]
    return [error for error in errors if error is not None]


def rerun_order(passes: Passes) -> list[Any]:
    """Return each epoch of a second run with the same seed, with that of the first run."""
    return list(zip(whole_epochs(passes, rerun=True), whole_epochs(passes), strict=False))


def orders_by_epoch(passes: Passes) -> list[int]:
    """Return the number of different orders among the epochs."""
    return [len(set(map(repr, whole_epochs(passes))))]


def orders_by_seed(passes: Passes) -> list[int]:
    """Return the number of different orders that two seeds give."""
    other = whole_epochs(passes, seed=1)
    return [1 if whole_epochs(passes)[: len(other)] == other else 2]


def resumed_order(passes: Passes, epoch: int) -> list[Any]:
    """Return each rank's batches after resuming in that epoch, with those that were due."""
    # A trainer's checkpoints come from a second run, which may be the only one of two epochs.
    epochs = max(whole_epochs(passes), whole_epochs(passes, rerun=True), key=len)
    return [
        (seen["batches"], whole[seen["skipped"] :])
        for own, whole in zip(passes, epochs[epoch], strict=True)
        for seen in own
        if seen.get("skipped") is not None and seen.get("epoch", 0) == epoch
    ]


def resumed_steps(passes: Passes, epoch: int) -> list[Any]:
    """Return the step at which each resumed run ends that epoch, with an uninterrupted run's."""
    own = passes[0]
    whole = [seen for seen in own if seen.get("rerun")]
    due = sum(seen["updates"] for seen in whole[: epoch + 1])
    return [(s["last_step"], due) for s in own if "last_step" in s and s["epoch"] == epoch]


def compared_steps(
    ranks: list[Record], groups: list[list[int]], documents: list[Any], objective: str | None
) -> Iterator[dict[str, Any]]:
    """Yield each step's `logit_errors`, and given an `objective`, its due loss and gradient.

    `groups` lists, for each DP rank, the ranks that share its micro-batches. `documents` holds each
    document's tokens, and the id that each token predicts. Documents are found by their ids, since
    another release may batch them in another order.
    """
    import torch

    from seqcheck.exact.documents_alone import (
        Document,
        applied_gradient,
        cross_entropy_terms,
        dpo_terms,
        evaluation_losses,
        gradient_of,
        run_alone,
    )

    model = ranks[0].reference_model
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    terms_of: Any = partial(cross_entropy_terms, loss=str(objective), ranks=len(groups))
    if objective == "dpo":
        terms_of = partial(dpo_terms, frozen=copy.deepcopy(model))
    # Ids rise through the dataset, so a document is known by its largest.
    known = {max(ids): (torch.tensor(ids), torch.tensor(labels)) for ids, labels in documents}
    times = Counter(token for ids, _ in documents for token in ids)
    for by_rank in zip(*(rank.steps for rank in ranks), strict=False):
        step = by_rank[0]
        model.load_state_dict(step["before"], strict=False)
        batches = []
        errors = []
        for group in groups:
            for shards in zip(*(by_rank[rank]["forwards"] for rank in group), strict=True):
                ids = torch.cat([s["inputs"]["input_ids"] for s in shards], 1).flatten().tolist()
                states = torch.cat([shard["hidden"] for shard in shards], 1).flatten(0, 1)
                batches.append([Document("", *known[token]) for token in ids if token in known])
                alone: dict[int, Any] = {}
                for document in batches[-1]:
                    hidden, document.loss = run_alone(model, document)
                    alone.update(zip(document.tokens.tolist(), hidden, strict=True))
                for token, state in zip(ids, states, strict=True):
                    if times[token] == 1 and token in alone:
                        errors.append(head(state - alone[token]).abs().detach().numpy())
        compared = {"logit_errors": errors, "loss": step["loss"]}
        if objective and step.get("is_evaluation"):
            with torch.no_grad():
                _, due = evaluation_losses(batches, terms_of, objective == "dpo")
            compared["expected_loss"] = due
        elif objective and (terms := terms_of(batches)):
            total: Any = sum(term for _, term in terms)
            compared["expected_loss"] = total.item()
            compared["expected"] = gradient_of(model, total)
            compared["found"] = applied_gradient(model, step)
        yield compared


def logit_error(steps: Compared) -> list[float]:
    """Return the largest logit difference in each step."""
    return [float(np.concatenate([[0], *step["logit_errors"]]).max()) for step in steps]


def gradient_error(steps: Compared) -> list[float]:
    """Return each step's distance from the due gradient, as a share of that gradient."""
    return [gradient_distance(step["found"], step["expected"]) for step in steps if "found" in step]


def loss_error(steps: Compared) -> list[float]:
    """Return each logged loss's distance from the due loss, as a share of the due loss."""
    losses: list[Any] = [(step["loss"], step.get("expected_loss")) for step in steps]
    # Old releases of transformers log four decimals, so a small loss is known less well.
    return [abs(loss - due) / max(due, 0.2) for loss, due in losses if None not in (loss, due)]


def evaluation_error(steps: Compared) -> list[float]:
    return loss_error(steps)


def metric_count(ranks: list[Record], token: int) -> list[int]:
    """Return how often the token is among the labels that `compute_metrics` is given."""
    return [(ranks[0].metric_labels or []).count(token)]


def split_error(ranks: list[Record], accumulated: list[Record]) -> list[float]:
    """Return the distance between the two runs' first gradients, as a share of one of them."""
    from seqcheck.exact.documents_alone import applied_gradient

    model = ranks[0].reference_model  # Megatron's recipe has none, and records the gradient.
    one, other = (
        applied_gradient(model, run[0].steps[0]) if model else run[0].steps[0]["found"]
        for run in (ranks, accumulated)
    )
    return [gradient_distance(other, one)]


def probed_logit_error(ranks: list[Record]) -> list[float]:
    """Return each document's largest distance from the logits that it has alone."""
    return [max(errors) for errors in ranks[0].probe["errors"]]


def probed_gradient_error(ranks: list[Record]) -> list[float]:
    return [ranks[0].probe["gradient_error"]]
