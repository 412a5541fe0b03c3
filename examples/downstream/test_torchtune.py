"""Each finding in torchtune's packer, and its workaround, without seqcheck."""

from torchtune.datasets import PackedDataset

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
