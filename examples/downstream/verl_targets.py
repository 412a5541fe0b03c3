"""verl's padding removal and its Ulysses slicing, as seqcheck targets."""

import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils import ulysses
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

import seqcheck
from seqcheck import reference


def there_and_back(rows, pad_token_id):
    """Removes the padding, scores each place on its next token as the model would, and pads the
    scores again. The padded batch is seqcheck's, since verl's comes from its rollout workers."""
    batch = reference.collate_rollouts(rows, pad_token_id=pad_token_id, return_tensors="pt")
    width = max(len(row["completion_ids"]) for row in rows)
    data = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids")}
    data["prompts"], data["responses"] = batch["input_ids"].tensor_split([-width], dim=1)
    data["response_mask"] = batch["completion_mask"][:, -width:]
    data = left_right_2_no_padding(TensorDict(data, batch_size=len(rows)))

    scores, tokens = [], torch.full_like(batch["input_ids"], pad_token_id)
    for index, (row, ids) in enumerate(zip(rows, data["input_ids"].unbind(), strict=True)):
        of_token = dict(zip(row["completion_ids"], row["old_log_probs"], strict=True))
        scores += [of_token.get(token, 0.0) for token in ids.roll(-1).tolist()]
        tokens[index, batch["attention_mask"][index] > 0] = ids
    return {
        "input_ids": tokens,
        "attention_mask": data["attention_mask"],
        "response_mask": data["loss_mask"],
        "old_log_probs": no_padding_2_padding(torch.tensor(scores), data),
    }


def _slice(batch, rank, world_size):
    """verl rolls the targets by one, and then slices them as it does the tokens."""
    ids, positions, _ = ulysses.ulysses_pad_and_slice_inputs(
        batch["input_ids"], batch["position_ids"], world_size
    )
    targets = batch["labels"].roll(-1, dims=1)
    targets, _, _ = ulysses.ulysses_pad_and_slice_inputs(targets, None, world_size, pad_value=-100)
    return {"input_ids": ids, "position_ids": positions, "shift_labels": targets}


sliced = seqcheck.Target(
    _slice,
    kind="sharder",
    setup=lambda _: ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD),
    layouts=["sp=2", "sp=3"],
    options={"packed": [True], "any_width": [False, True], "first_label_live": [False]},
)
