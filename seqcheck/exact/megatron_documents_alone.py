"""Runs each document of a Megatron step alone, on one rank, and compares the ranks with that.

Everything here is plain, so `seqcheck script` can paste it.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from torch.nn.utils.rnn import pad_sequence

from seqcheck.trace.vocabulary import FIRST_TRACED

Batch = dict[str, Any]

ROUNDING = 1e-4


def documents_of(batch: Batch) -> list[Batch]:
    """As the dataset made them. A pretraining sample is one, whatever it joins."""
    documents = []
    for row, tokens in enumerate(batch["tokens"]):
        offsets = batch["cu_seqlens"][row].tolist() if "cu_seqlens" in batch else [0, len(tokens)]
        documents += [
            {key: batch[key][row, start:stop] for key in ("tokens", "labels", "loss_mask")}
            for start, stop in pairwise(offsets)
            if start < stop
        ]
    return documents


def run_documents(
    model: Any, documents: list[Batch], weight: float
) -> tuple[float, dict[int, Any]]:
    """Each document has a row of its own, padded on the right. Adds the gradient of their weighted
    loss, and returns the loss and each layer's hidden states."""
    device, hidden = next(model.parameters()).device, {}
    tokens, labels, mask = (
        pad_sequence([document[key] for document in documents], batch_first=True).to(device)
        for key in ("tokens", "labels", "loss_mask")
    )

    def note(layer: Any, _: Any, output: Any) -> None:
        hidden[layer.layer_number] = (output[0] if isinstance(output, tuple) else output).detach()

    positions = torch.arange(tokens.shape[1], device=device).expand(tokens.shape)
    with ExitStack() as hooks:
        for layer in model.decoder.layers:
            hooks.enter_context(layer.register_forward_hook(note))
        total = (model(tokens, positions, None, labels=labels, loss_mask=mask) * mask).sum()
    # MTP's loss joins the backward pass by itself. Unless the loss is per token, it is a mean.
    by_token = model.config.calculate_per_token_loss
    MTPLossAutoScaler.set_loss_scale(torch.tensor(weight, device=device))
    (total * weight / (1 if by_token else mask.sum().clamp(min=1))).backward()
    return total.item(), hidden


def taken_gradient(model: Any) -> Any:
    """That of the whole model, by each element's place in it. It is then cleared."""
    whole = np.zeros(max(int(place.max()) for place in model.whole_places) + 2)
    for parameter, place in zip(model.whole.parameters(), model.whole_places, strict=True):
        if parameter.grad is not None:
            whole[place.ravel()] += parameter.grad.ravel().double().cpu().numpy()
        parameter.grad = None
    return whole[:-1]


def compare_with_documents_alone(
    args: Any, model: Any, batches: list[Batch], ranks: list[dict[str, Any]]
) -> dict[str, Any]:
    """`ranks` holds what `run_schedule` gave on each. Returns, among other things, the `expected`
    gradient and the one that was `found`, and each document's `logit_errors`."""
    by_batch = [documents_of(batch) for batch in batches]
    count = sum(int(batch["loss_mask"].sum()) for batch in batches)
    weight = 1 / (max(count, 1) if args.calculate_per_token_loss else len(batches))
    totals, states = zip(*(run_documents(model.whole, b, weight) for b in by_batch), strict=True)
    expected = taken_gradient(model)
    found, worst = furthest_copies(model, ranks, expected)
    logged = [loss for rank in ranks if not rank["place"][3] for loss in rank["losses"]]
    step = {
        "documents": [document["tokens"].tolist() for batch in by_batch for document in batch],
        "labels": [
            [torch.where(each["loss_mask"] > 0, each["labels"], -100).tolist() for each in batch]
            for batch in by_batch
        ],
        "expected": expected,
        "found": found,
        "worst": worst,
        "expected_loss": sum(totals) / max(count, 1),
        "loss": sum(t for t, _ in logged) / max(sum(n for _, n in logged), 1) if logged else None,
        "by_document": [],
    }
    if np.linalg.norm(found - expected) > ROUNDING * np.linalg.norm(expected):
        for batch in () if args.mtp_num_layers else by_batch:  # MTP's weights follow the batch.
            targets = max(sum(float(document["loss_mask"].sum()) for document in batch), 1)
            for document in batch:
                share = float(document["loss_mask"].sum()) / targets
                share = 1 if args.calculate_per_token_loss else share
                run_documents(model.whole, [document], weight * share)
                step["by_document"].append(taken_gradient(model))
    return step | hidden_errors(args, model.whole, by_batch, states, ranks)


def furthest_copies(model: Any, ranks: list[dict[str, Any]], expected: Any) -> tuple[Any, Any]:
    """Of each element's gradient, the copy that is furthest from the expected one. Beside it, the
    rank and the tensor with the largest error."""
    found, errors = expected.copy(), []
    starts = np.cumsum([0, *(np.prod(shape) for shape in model.shapes.values())])
    for rank, (seen, places) in enumerate(zip(ranks, model.places, strict=True)):
        places, own = places[places >= 0], seen["gradient"][places >= 0]
        error = np.nan_to_num(abs(own - expected[places]), nan=np.inf)
        further = error > abs(found[places] - expected[places])
        found[places[further]] = own[further]
        tensors = np.searchsorted(starts, places, side="right") - 1
        by_tensor = np.bincount(tensors, error**2, len(model.shapes))
        errors.append((by_tensor.max(), -rank, list(model.shapes)[by_tensor.argmax()]))
    _, rank, name = max(errors)
    return found, (-rank, name)


def held_states(args: Any, ranks: list[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """The layer, the rank, the micro-batch, and the tokens with their hidden states."""
    first_stage = {seen["place"][1:]: seen["tokens"] for seen in ranks if not seen["place"][0]}
    for rank, seen in enumerate(ranks):
        _, replica, _, tp_rank = seen["place"]
        for layer, outputs in seen["hidden"].items():
            pairs = zip(first_stage[seen["place"][1:]], outputs, strict=False)
            for number, (tokens, hidden) in enumerate(pairs):
                parts = args.tensor_model_parallel_size if args.sequence_parallel else 1
                own = np.array_split(tokens.T, parts)[tp_rank % parts].ravel()
                hidden = hidden.reshape(-1, hidden.shape[-1])
                if len(own) == len(hidden):
                    yield layer, rank, number * args.data_parallel_size + replica, own, hidden


def hidden_errors(
    args: Any, model: Any, by_batch: list[list[Batch]], states: Any, ranks: list[dict[str, Any]]
) -> dict[str, Any]:
    """Each document's `logit_errors`, and its `departures`: for each stage's last layer and each
    rank, how far its hidden states are off, as a share of their norm."""
    documents = [document for batch in by_batch for document in batch]
    firsts = np.cumsum([0, *map(len, by_batch)])
    errors = np.zeros((len(documents), max(len(document["tokens"]) for document in documents)))
    departures: dict[tuple[int, int], Any] = {}
    norm = getattr(model.decoder, "final_layernorm", None) or model.decoder.final_norm
    head = model.shared_embedding_or_output_weight()
    for layer, rank, number, tokens, hidden in held_states(args, ranks):
        ids = pad_sequence([document["tokens"] for document in by_batch[number]]).numpy()
        alone = states[number][layer].flatten(0, 1).float().cpu().numpy()
        cells, twins = nearest_twins(tokens, hidden, ids.ravel(), alone)
        offsets, rows = np.divmod(twins, ids.shape[1])
        pair = np.nan_to_num(np.stack([hidden[cells], alone[twins]]), nan=1e9)
        off = np.linalg.norm(pair[0] - pair[1], axis=-1) / np.linalg.norm(pair[1], axis=-1)
        by_document = departures.setdefault((layer, rank), np.zeros(len(documents)))
        np.maximum.at(by_document, firsts[number] + rows, off)
        if layer == len(model.decoder.layers):
            with torch.no_grad():
                logits = (norm(torch.from_numpy(pair).to(head)) @ head.T).float().cpu().numpy()
            worst = abs(logits[0] - logits[1]).max(axis=-1)
            np.maximum.at(errors, (firsts[number] + rows, offsets), worst)
    cut = [row[: len(document["tokens"])] for row, document in zip(errors, documents, strict=True)]
    return {"logit_errors": cut, "departures": departures}


def nearest_twins(tokens: Any, hidden: Any, ids: Any, alone: Any) -> tuple[Any, Any]:
    """The cells that hold an ordinary token, and its place among the documents run alone. Where
    several places have one id, it is the place whose hidden state is nearest."""
    cells, twins = np.nonzero((tokens[:, None] == ids) & (ids >= FIRST_TRACED))
    order = np.lexsort((np.linalg.norm(hidden[cells] - alone[twins], axis=-1), cells))
    chosen = order[np.unique(cells[order], return_index=True)[1]]
    return cells[chosen], twins[chosen]
