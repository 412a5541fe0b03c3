"""ms-swift's collator and its Ulysses and ring splitter, as seqcheck targets.

pip install --no-deps --target .downstream -r examples/downstream/requirements.txt
PYTHONPATH=.downstream seqcheck check examples/downstream/swift_targets.py:sft
"""

from functools import partial
from types import SimpleNamespace

import torch
from swift.sequence_parallel import sequence_parallel
from swift.template import Template, TemplateMeta

import seqcheck


def encoded(row):
    """As `Template.encode` leaves a row: with its length, and with its first label masked."""
    length = len(row["input_ids"])
    return row | {"labels": [-100, *row["labels"][1:]][:length], "length": length}


def encoded_pair(row):
    prompt, pair = row["prompt_ids"], {}
    for side in ("chosen", "rejected"):
        completion = row[f"{side}_ids"]
        one = {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
        pair |= {f"{side}_{key}": value for key, value in encoded(one).items()}
    return pair


def _template(tokenizer, mode, **options):
    template = Template(None, TemplateMeta("plain", [], ["{{QUERY}}"], None), **options)
    template.processor = tokenizer
    template.set_mode(mode)
    return template


def _collator(tokenizer, mode="train", padding_free=False, padding_side="right"):
    template = _template(tokenizer, mode, padding_free=padding_free, padding_side=padding_side)
    return template.data_collator


def _megatron_collator(tokenizer, padding_free=False, cp=1, tp=1):
    template = _template(tokenizer, "train", padding_free=padding_free, sequence_parallel_size=cp)
    template.use_megatron = True
    return partial(template.data_collator, padding_to=cp * tp if cp * tp > 1 else None)


LAYOUTS = {"padding_free": [False, True], "padding_side": ["right", "left"]}
sft = seqcheck.Target(_collator, prepare=encoded, options=LAYOUTS)
preference = seqcheck.Target(
    _collator, kind="preference", prepare=encoded_pair, options=LAYOUTS | {"mode": ["rlhf"]}
)
megatron = seqcheck.Target(
    _megatron_collator,
    prepare=encoded,
    options={"padding_free": [False, True], "cp": [1, 2, 3], "tp": [1, 2, 4]},
)


class Inputs(torch.nn.Module):
    """A stand-in for the model, which returns what the splitter's forward hook passes on."""

    def forward(self, **inputs):
        return inputs


model = Inputs()


def make_mesh(layout):
    """The steps of `sequence_parallel.prepare` that concern the batch and not attention."""
    # Ulysses gets the largest number of ranks that divides the heads. The ring gets the rest.
    sequence_parallel.world_size, sequence_parallel.num_heads = layout.world_size, layout.sp
    sequence_parallel.tokenizer = SimpleNamespace(pad_token_id=0)
    sequence_parallel._init_device_mesh()
    sequence_parallel._prepare_forward_hook(model)


def _split(batch, rank, world_size):
    """The trainer shifts and splits the labels, and the hook splits the rest."""
    sequence_parallel.prepare_inputs(batch)
    return model(**batch)


def _splitter(layouts, packed):
    return seqcheck.Target(
        _split,
        kind="sharder",
        setup=make_mesh,
        layouts=layouts,
        policy=seqcheck.Policy(labels_shifted=True),
        options={"packed": packed, "any_width": [False, True], "first_label_live": [False]},
    )


ulysses = _splitter(["sp=2", "sp=3"], packed=[False, True])
ring = _splitter(["cp=2", "cp=2,sp=2"], packed=[True])  # ms-swift refuses a ring on padded rows.
