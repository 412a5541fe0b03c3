"""The current findings in GRPO, GKD and SFT on images, shown with TRL and transformers alone."""

import datasets
import pytest
import torch
import transformers
import trl
from PIL import Image
from trl.experimental.utils import DataCollatorForChatML
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

from tests.upstream.test_reproductions import model, tokenizer

PLAIN = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
IMAGE = 2


def losses_of(folder, steps_per_generation):
    """For a completion of 1 token and one of 5, each in a step of its own, with advantages of 1."""

    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return [[1], [3, 4, 5, 6, 1]], None, None

        def compute_loss(self, model, inputs, **options):
            inputs["advantages"] = torch.ones_like(inputs["advantages"])
            losses.append(-(loss := super().compute_loss(model, inputs, **options)).item())
            return loss

    losses = []
    split = {"gradient_accumulation_steps": 2 // steps_per_generation, "steps_per_generation": 2}
    config = trl.GRPOConfig(
        folder,
        **PLAIN,
        **split,
        per_device_train_batch_size=1,
        num_generations=2,
        num_train_epochs=1,
    )
    rows = datasets.Dataset.from_list([{"prompt": "a"}])
    Fixed(model(), lambda **_: [0.0, 1.0], config, rows, processing_class=tokenizer()).train()
    return sorted(losses)


def test_dapo_divides_by_an_estimate_unless_a_step_is_a_generation_batch(tmp_path):
    """A mean over a step's own tokens would be 1 in each step."""
    assert losses_of(tmp_path, 2) == pytest.approx([1 / 3, 5 / 3], rel=1e-3)
    assert sum(losses_of(tmp_path, 1)) == pytest.approx(1)


def test_gkd_takes_the_generation_prompt_to_be_a_prefix():
    def collated(cue):
        turns = "{% for m in messages %}{{ m.content }} {% endfor %}"
        words = tokenizer(
            chat_template=turns + "{% if add_generation_prompt %}" + cue + "{% endif %}"
        )
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b c"}]
        batch = DataCollatorForChatML(words)([{"messages": chat}])
        return batch["prompts"].tolist(), batch["labels"].tolist()

    assert collated("") == ([[3]], [[-100, 4, 5]])
    assert collated("d") == ([[3, 4]], [[-100, -100, 5]])


def test_a_prompt_beside_an_image_is_cut_inside_a_tag():
    template = (
        "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<think>{% endif %}"
    )
    row = {
        "prompt": [{"role": "user", "content": "a"}],
        "completion": [{"role": "assistant", "content": ""}],
    }
    cut = trl.apply_chat_template(row, tokenizer(chat_template=template))
    assert cut == {"prompt": "a<eos><", "completion": "eos>"}


@pytest.fixture
def first_batch(tmp_path):
    def collate(row, **options):
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
        words = tokenizer(extra_special_tokens={"image_token": "<image>"})
        processor = transformers.LlavaProcessor(images, words, patch_size=4)
        rows = datasets.Dataset.from_list([row | {"images": [Image.new("RGB", (8, 8))]}])
        config = trl.SFTConfig(tmp_path, **PLAIN, **options)
        trainer = trl.SFTTrainer(model(), config, None, rows, processing_class=processor)
        return next(iter(trainer.get_train_dataloader()))

    return collate


TEXT, SPLIT = {"text": "<image> a b"}, {"prompt": "<image> a", "completion": " b"}
KEPT = {"remove_unused_columns": False}


def test_placeholders_are_targets_unless_prompts_are_masked(first_batch):
    assert first_batch(TEXT, **KEPT)["labels"].eq(IMAGE).sum() == 4
    assert first_batch(SPLIT, completion_only_loss=False)["labels"].eq(IMAGE).sum() == 4
    assert first_batch(SPLIT)["labels"].eq(IMAGE).sum() == 0


def test_the_text_column_beside_images_is_removed_as_unused(first_batch):
    with pytest.raises(KeyError, match="Unexpected input keys"):
        first_batch(TEXT)
    assert "pixel_values" in first_batch(TEXT, **KEPT)


def test_truncation_splits_an_image_or_raises(first_batch):
    batch = first_batch(SPLIT, max_length=3)
    assert (batch["input_ids"].eq(IMAGE).sum(), len(batch["pixel_values"])) == (3, 1)
    with pytest.raises(ValueError, match="Mismatch in `image` token count"):
        first_batch(TEXT, max_length=3, **KEPT)
    assert first_batch(SPLIT, max_length=None)["input_ids"].eq(IMAGE).sum() == 4


def test_a_pad_multiple_must_divide_max_length_with_images(first_batch):
    with pytest.raises(ValueError, match="not a multiple of pad_to_multiple_of"):
        first_batch(TEXT, pad_to_multiple_of=48, **KEPT)
    assert (
        first_batch(TEXT, pad_to_multiple_of=48, max_length=None, **KEPT)["labels"].shape[1] == 48
    )


def test_a_row_with_an_image_is_built_whole_and_then_sliced(first_batch):
    ids = first_batch(SPLIT | {"completion": " b" * 100}, max_length=8)["input_ids"]
    assert ids.numel() == 8 and ids.untyped_storage().nbytes() > 100 * ids.element_size()


def test_the_pair_collator_takes_the_image_out_of_a_row_that_may_be_repeated():
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    words = tokenizer(extra_special_tokens={"image_token": "<image>"})
    processor = transformers.LlavaProcessor(images, words, patch_size=4)
    collate = DataCollatorForVisionPreference(processor)
    pair, image = (
        {"prompt": "<image> a", "chosen": " b", "rejected": " c"},
        Image.new("RGB", (8, 8)),
    )
    with pytest.raises(KeyError, match="image"):
        collate([pair | {"image": image}] * 2)
    assert len(collate([pair | {"images": [image]}] * 2)["input_ids"]) == 4
