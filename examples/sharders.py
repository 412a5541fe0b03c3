"""Two sharders, for `--kind sharder`. The second loses a target at every cut."""

from torch.nn.functional import pad


def zigzag(batch, rank, world_size):
    batch["shift_labels"] = pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    return cut_before_shifting(batch, rank, world_size)


def cut_before_shifting(batch, rank, world_size):
    mine = [rank, 2 * world_size - 1 - rank]
    return {
        key: value.unflatten(1, (2 * world_size, -1))[:, mine].flatten(1)
        for key, value in batch.items()
    }
