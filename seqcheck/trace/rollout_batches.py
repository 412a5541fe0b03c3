"""Reads a batch of RL rollouts, in any of the usual layouts, into rows."""

import re
from collections.abc import Iterator

import numpy as np

from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.core.rollouts import ScoredRow
from seqcheck.trace.grid import Misaligned

_LOG_PROBS = r"(per_token_|action_)?log_?p(rob)?s?"
_COMPLETION = "(completion|response|action)"
SPELLINGS = {
    "input_ids": r"input_ids|sequences?|tokens",
    "prompt_ids": r"(prompt|query)_((input_|token_)?ids|tokens)|prompts?|queries",
    "completion_ids": rf"{_COMPLETION}_((input_|token_)?ids|tokens)|{_COMPLETION}s?",
    "attention_mask": r"att\w*masks?",
    "prompt_mask": r"(prompt|query)_(attention_)?masks?",
    "completion_mask": rf"{_COMPLETION}_(attention_)?masks?",
    "tool_mask": r"(tool|env)_masks?",
    "loss_mask": r"loss_masks?",
    "labels": r"labels",
    "position_ids": r"position_ids",
    "advantages": r"adv(antage)?s?",
    "old_log_probs": rf"((old|sampling|rollout|behaviou?r)_)?{_LOG_PROBS}",
    "ref_log_probs": rf"(ref|reference|base)_{_LOG_PROBS}",
}
"""What a row or a batch can hold, with the usual names of each."""
_VALUES = ("advantages", "old_log_probs", "ref_log_probs")


def meaning_of(key: object) -> str | None:
    return next((n for n, spelling in SPELLINGS.items() if re.fullmatch(spelling, str(key))), None)


def rows_of(snapshot: Snapshot, pad: int, policy: Policy) -> Iterator[ScoredRow]:
    for key in (key for key in snapshot.unreadable if meaning_of(key)):
        raise Misaligned(f"{key} is {snapshot.unreadable[key]}.")
    batch = {name: array for key, array in snapshot.arrays.items() if (name := meaning_of(key))}
    tokens, visible = _tokens(batch, pad, [*snapshot.keys])
    grids = {
        name: _on_the_grid(name, array, tokens.shape, policy, batch)
        for name, array in batch.items()
        if name in ("completion_mask", "tool_mask", "loss_mask", "labels", *_VALUES)
    }
    masks = [grids[name] != 0 for name in grids if name.endswith("_mask")]
    masks += [grids["labels"] > 0] if "labels" in grids else []
    if not grids.keys() & {"completion_mask", "loss_mask", "labels"}:
        raise CannotCheck("The batch has no completion_mask, response_mask, loss_mask or labels.")
    weights = np.all(masks, axis=0).astype(float)
    targets = grids.get("labels", np.full(tokens.shape, IGNORE)).astype(np.int64)
    positions = batch.get("position_ids", np.ones(tokens.shape)).reshape(tokens.shape)
    for row in range(len(tokens)):
        # A flat batch has several rollouts in a row, each counted from 0.
        starts = np.flatnonzero((positions[row] == 0) & visible[row])[1:]
        for cells in np.split(np.arange(tokens.shape[1]), starts):
            yield ScoredRow(
                tokens=tokens[row, cells],
                visible=visible[row, cells],
                weights=weights[row, cells],
                targets=targets[row, cells],
                values={name: grids[name][row, cells] for name in _VALUES if name in grids},
            )


def _tokens(batch: dict[str, Array], pad: int, keys: list[str]) -> tuple[Array, Array]:
    """Return the whole sequences, and which of their cells the model sees."""
    if "input_ids" in batch:
        tokens = np.atleast_2d(batch["input_ids"])
        mask = np.atleast_2d(batch.get("attention_mask", np.ones(tokens.shape)))
    elif batch.keys() >= {"prompt_ids", "completion_ids", "completion_mask"}:
        shown = batch.get("prompt_mask", batch["prompt_ids"] != pad)
        if len(batch["prompt_ids"]) != len(batch["completion_ids"]):
            raise Misaligned("The prompts and the completions have unequal numbers of rows.")
        tokens = np.hstack([batch["prompt_ids"], batch["completion_ids"]])
        mask = batch.get("attention_mask", np.hstack([shown, batch["completion_mask"]]))
    else:
        raise CannotCheck(
            f"The batch has {', '.join(sorted(keys))}. It needs input_ids, or prompt_ids, "
            "completion_ids and completion_mask."
        )
    if mask.shape != tokens.shape:
        raise Misaligned(f"The mask has shape {[*mask.shape]}, and the tokens {[*tokens.shape]}.")
    return tokens, mask != 0


def _on_the_grid(
    name: str, array: Array, shape: tuple[int, ...], policy: Policy, batch: dict[str, Array]
) -> Array:
    """Return a field in the shape of the tokens.

    A narrower field is about the last tokens of each row, as in TRL, verl and OpenRLHF.
    """
    rows, width = shape
    if name == "advantages" and array.shape in ((rows,), (rows, 1)):
        return np.broadcast_to(array.reshape(rows, 1), shape)
    array = np.atleast_2d(array)
    allowed = {width, width - 1, *(batch[k].shape[-1] for k in batch if k.startswith("completion"))}
    if (
        array.ndim != 2
        or len(array) != rows
        or array.shape[1] not in allowed
        or array.shape[1] > width
    ):
        raise Misaligned(f"{name} has shape {[*array.shape]}, and the tokens have {[*shape]}.")
    if array.shape[1] == width and policy.labels_shifted:
        array = array[:, :-1]
    return np.pad(array, ((0, 0), (width - array.shape[1], 0)))
