"""Each finding in torchtune, and its workaround, without seqcheck."""

import pytest
import torch
from torchtune import training
from torchtune.datasets import PackedDataset
from torchtune.models.llama3 import llama3

START, END = 1, 2


def row(*tokens, first_label=True):
    return {"tokens": [*tokens], "labels": [tokens[0] if first_label else -100, *tokens[1:]]}


def test_an_end_token_is_trained_to_predict_the_next_start_token():
    def after_the_end(**options):
        rows = [row(START, 5, END), row(START, 6, END, **options)]
        return PackedDataset(rows, max_seq_len=6)[0]["labels"][3]

    assert after_the_end() == START
    assert after_the_end(first_label=False) == -100


def test_positions_fall_to_0_inside_a_document_that_is_longer_than_a_pack():
    def second_pack(length):
        rows = [row(3), row(*range(10, 10 + length)), row(4, 5, 6)]
        pack = PackedDataset(rows, max_seq_len=4, split_across_pack=True)[1]
        return pack["input_pos"][: pack["seq_lens"][0]].tolist()

    assert second_pack(7) == [3, 0, 1, 2]
    assert second_pack(4) == [3]


@pytest.mark.parametrize(("dtype", "moves"), [("bf16", False), ("fp32", True)])
def test_the_rate_of_the_full_configs_never_moves_a_norm_in_bf16(dtype, moves):
    """The recipe builds its model and optimizer with these calls."""
    with training.set_default_dtype(training.get_dtype(dtype, torch.device("cpu"))):
        model = llama3(8, num_layers=1, num_heads=2, num_kv_heads=2, embed_dim=8, max_seq_len=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    ids = torch.tensor([[2, 3, 4, 5]])
    for _ in range(100):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids)[0, :-1], ids[0, 1:]).backward()
        optimizer.step()
    assert model.norm.scale.grad.all()
    assert (model.norm.scale != 1).any() == moves
