"""LLaMA-Factory's neat packing and its collator. They take text, so they need an adapter."""

import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parent / "stubs"))

from llamafactory.data import TEMPLATES, SFTDataCollatorWith4DAttentionMask
from llamafactory.data.processor import PackedSupervisedDatasetProcessor


class Tokenised(PackedSupervisedDatasetProcessor):
    def _encode_data_example(self, response, **_):
        return list(response[0]["input_ids"]), list(response[0]["labels"])


def neat_packs(rows, tokenizer, max_length):
    """Its packs are one token wider than `max_length`: the trainer takes 1 off `cutoff_len`."""
    template, arguments = (
        TEMPLATES["default"],
        SimpleNamespace(cutoff_len=max_length, neat_packing=True),
    )
    unused = ("_system", "_tools", "_images", "_videos", "_audios")
    columns = {"_prompt": [[None]] * len(rows), "_response": [[row] for row in rows]}
    columns |= dict.fromkeys(unused, [None] * len(rows))
    packs = Tokenised(template, tokenizer, None, arguments).preprocess_dataset(columns)
    collate = SFTDataCollatorWith4DAttentionMask(
        tokenizer, template=template, pad_to_multiple_of=8, block_diag_attn=True, neat_packing=True
    )
    for values in zip(*packs.values(), strict=True):
        yield collate([dict(zip(packs, values, strict=True))])
