"""Runs each document of a Megatron step alone, on one rank, and compares the ranks with that.

Everything here is plain, so `seqcheck script` can paste it.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from torch.nn.utils.rnn import pad_sequence

from seqcheck.exact.gradients import flat_gradient
from seqcheck.trace.vocabulary import FIRST_TRACED

Batch = dict[str, Any]

KEYS = ("tokens", "labels", "loss_mask")
ROUNDING = 1e-4


def documents_of(batch: Batch) -> list[Batch]:
    """Split a micro-batch at its boundaries. A pretraining sample counts as one document."""
    documents = []
    for row, tokens in enumerate(batch["tokens"]):
        offsets = batch["cu_seqlens"][row].tolist() if "cu_seqlens" in batch else [0, len(tokens)]
        documents += [
            {key: batch[key][row, start:stop] for key in KEYS}
            for start, stop in pairwise(offsets)
            if start < stop
        ]
    return documents


def run_documents(model: Any, documents: list[Batch], weight: float) -> tuple[float, Any]:
    """Run each document in a row of its own, and add the gradient of the weighted loss.

    Return the summed loss, and the hidden states after each layer.
    """
    device = next(model.parameters()).device
    tokens, labels, mask = (
        pad_sequence([document[key] for document in documents], batch_first=True).to(device)
        for key in KEYS
    )
    positions = torch.arange(tokens.shape[1], device=device).expand(tokens.shape)
    with watching(model.decoder.layers) as hidden:
        total = (model(tokens, positions, None, labels=labels, loss_mask=mask) * mask).sum()
    # MTP's loss joins the backward pass by itself. Unless the loss is per token, it is a mean.
    by_token = model.config.calculate_per_token_loss
    MTPLossAutoScaler.set_loss_scale(torch.tensor(weight, device=device))
    (total * weight / (1 if by_token else mask.sum().clamp(min=1))).backward()
    return total.item(), hidden


@contextmanager
def watching(layers: Iterable[Any]) -> Iterator[dict[int, list[Any]]]:
    """Collect each output of these layers, by layer number, with a row for each token."""
    hidden: dict[int, list[Any]] = {}

    def note(layer: Any, _: Any, output: Any) -> None:
        states = (output[0] if isinstance(output, tuple) else output).detach().flatten(0, -2)
        hidden.setdefault(layer.layer_number, []).append(states.float().cpu().numpy().copy())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield hidden


def taken_gradient(model: Any) -> Any:
    """Return the whole model's gradient, in the order of its elements' places, and clear it."""
    gradient = flat_gradient(model.whole).cpu()
    model.whole.zero_grad()
    # Unused elements have the place -1, and fall into a first bin that is dropped.
    return np.bincount(model.whole_places + 1, gradient)[1:]


def compare_with_documents_alone(
    args: Any, model: Any, batches: list[Batch], ranks: list[dict[str, Any]]
) -> dict[str, Any]:
    """Compare what `run_schedule` gave on each of the `ranks` with each document run alone.

    The result has the `expected` gradient and the one that was `found`, and each document's
    `logit_errors`. If the gradients differ, `by_document` has each document's part of the first.
    """
    by_batch = [documents_of(batch) for batch in batches]
    by_token = args.calculate_per_token_loss
    counts = [int(batch["loss_mask"].sum()) for batch in batches]
    label_count = max(sum(counts), 1)
    weight = 1 / (label_count if by_token else len(batches))
    totals, states = zip(*(run_documents(model.whole, b, weight) for b in by_batch), strict=True)
    expected = taken_gradient(model)
    found, worst = furthest_copies(model, ranks, expected)
    by_document = []
    differs = np.linalg.norm(found - expected) > ROUNDING * np.linalg.norm(expected)
    if differs and not args.mtp_num_layers:  # MTP's weights depend on the whole micro-batch.
        for batch, count in zip(by_batch, counts, strict=True):
            for document in batch:
                share = 1 if by_token else float(document["loss_mask"].sum()) / max(count, 1)
                run_documents(model.whole, [document], weight * share)
                by_document.append(taken_gradient(model))
    logged = [loss for rank in ranks if not rank["place"][3] for loss in rank["losses"]]
    return hidden_errors(args, model.whole, by_batch, states, ranks) | {
        "by_batch": by_batch,
        "expected": expected,
        "found": found,
        "worst": worst,
        "expected_loss": sum(totals) / label_count,
        "loss": sum(t for t, _ in logged) / max(sum(n for _, n in logged), 1) if logged else None,
        "by_document": by_document,
    }


def furthest_copies(model: Any, ranks: list[dict[str, Any]], expected: Any) -> tuple[Any, Any]:
    """Return the gradient, taking each element from the rank where it is furthest from its due.

    Also return the rank and the name of the tensor with the largest error.
    """
    found = expected.copy()
    errors = []
    names = list(model.shapes)
    tensor_at = np.repeat(range(len(names)), [np.prod(shape) for shape in model.shapes.values()])
    for rank, (seen, places) in enumerate(zip(ranks, model.places, strict=True)):
        own = seen["gradient"][places >= 0]
        places = places[places >= 0]
        error = np.nan_to_num(abs(own - expected[places]), nan=np.inf)
        further = error > abs(found[places] - expected[places])
        found[places[further]] = own[further]
        by_tensor = np.bincount(tensor_at[places], error**2, len(names))
        errors.append((by_tensor.max(), -rank, names[by_tensor.argmax()]))
    _, rank, name = max(errors)
    return found, (-rank, name)


def held_states(args: Any, ranks: list[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """Yield a layer, a rank, a micro-batch's number, and the tokens with their hidden states."""
    parts = args.tensor_model_parallel_size if args.sequence_parallel else 1
    first_stage = {seen["place"][1:]: seen["tokens"] for seen in ranks if not seen["place"][0]}
    for rank, seen in enumerate(ranks):
        _, replica, _, tp_rank = seen["place"]
        for layer, outputs in seen["hidden"].items():
            pairs = zip(first_stage[seen["place"][1:]], outputs, strict=False)
            for number, (tokens, hidden) in enumerate(pairs):
                own = np.array_split(tokens.T, parts)[tp_rank % parts].ravel()
                if len(own) == len(hidden):
                    yield layer, rank, number * args.data_parallel_size + replica, own, hidden


def hidden_errors(
    args: Any, model: Any, by_batch: list[list[Batch]], states: Any, ranks: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return each document's `logit_errors`, and the `departures`.

    The departures say, for each stage's last layer and each rank, how far each document's hidden
    states are off, as a share of their norm.
    """
    lengths = [len(document["tokens"]) for batch in by_batch for document in batch]
    firsts = np.cumsum([0, *map(len, by_batch)])
    errors = np.zeros((len(lengths), max(lengths)))
    departures: dict[tuple[int, int], Any] = {}
    norm = getattr(model.decoder, "final_layernorm", None) or model.decoder.final_norm
    head = model.shared_embedding_or_output_weight()
    for layer, rank, number, tokens, hidden in held_states(args, ranks):
        ids = pad_sequence([document["tokens"] for document in by_batch[number]]).numpy()
        alone = states[number][layer][0]
        cells, twins = nearest_twins(tokens, hidden, ids.ravel(), alone)
        offsets, rows = np.divmod(twins, ids.shape[1])
        documents = firsts[number] + rows
        pair = np.nan_to_num(np.stack([hidden[cells], alone[twins]]), nan=1e9)
        off = np.linalg.norm(pair[0] - pair[1], axis=-1) / np.linalg.norm(pair[1], axis=-1)
        by_document = departures.setdefault((layer, rank), np.zeros(len(lengths)))
        np.maximum.at(by_document, documents, off)
        if layer == len(model.decoder.layers):
            with torch.no_grad():
                logits = (norm(torch.from_numpy(pair).to(head)) @ head.T).float().cpu().numpy()
            worst = abs(logits[0] - logits[1]).max(axis=-1)
            np.maximum.at(errors, (documents, offsets), worst)
    cut = [row[:length] for row, length in zip(errors, lengths, strict=True)]
    return {"logit_errors": cut, "departures": departures}


def nearest_twins(tokens: Any, hidden: Any, ids: Any, alone: Any) -> tuple[Any, Any]:
    """Return the cells that hold an ordinary token, and the index of each one's twin in `ids`.

    Where several indices have the token's id, the twin is the one whose hidden state is nearest.
    """
    cells, twins = np.nonzero((tokens[:, None] == ids) & (ids >= FIRST_TRACED))
    order = np.lexsort((np.linalg.norm(hidden[cells] - alone[twins], axis=-1), cells))
    chosen = order[np.unique(cells[order], return_index=True)[1]]
    return cells[chosen], twins[chosen]
