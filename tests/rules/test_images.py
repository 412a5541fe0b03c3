"""The rules on images, on wrong twins of TRL's real trainer."""

import pytest
import torch
import trl
from verdicts import found_in

from seqcheck.core.case import Case, Example

EXAMPLES = (
    Example(prompt=1, completion=2),
    Example(prompt=2, completion=1),
    Example(prompt=1, completion=1),
)


def findings(trainer, images):
    options = {"format": "conversational_prompt_completion", "per_device_train_batch_size": 3}
    return found_in(trainer, Case(examples=EXAMPLES, options=options | {"images": images}))


def changing(change):
    class Twin(trl.SFTTrainer):
        def __init__(self, **given):
            super().__init__(**given)
            collate = self.data_collator
            self.data_collator = lambda rows: {**(batch := collate(rows)), **change(batch)}

    return Twin


class ForgetsTypes(trl.SFTTrainer):
    def _prepare_inputs(self, inputs):
        flat = torch.arange(inputs["input_ids"].shape[1]).expand(3, *inputs["input_ids"].shape)
        kept = {key: value for key, value in inputs.items() if key != "mm_token_type_ids"}
        return super()._prepare_inputs(kept | {"position_ids": flat})


def types_one_off(batch):
    return {"mm_token_type_ids": batch["mm_token_type_ids"].roll(-1, 1)}


TWINS = {
    "images-aligned: other image": (
        changing(lambda b: {"pixel_values": b["pixel_values"].flip(0)}),
        "fixed",
    ),
    "supervision-exact: trained": (
        changing(lambda b: {"labels": torch.where(b["input_ids"] == 6, 6, b["labels"])}),
        "fixed",
    ),
    "fields-aligned: token type": (changing(types_one_off), "grid"),
    "fields-aligned: field not passed on": (ForgetsTypes, "grid"),
    "documents-isolated: leak": (ForgetsTypes, "grid"),
}


@pytest.mark.parametrize("finding", TWINS)
def test_a_wrong_twin_is_caught(finding):
    assert finding in findings(*TWINS[finding])


@pytest.mark.parametrize("images", ["fixed", "grid"])
def test_the_real_trainer_passes_on_none_one_and_two_images_a_row(images):
    assert findings(trl.SFTTrainer, images) == set()
