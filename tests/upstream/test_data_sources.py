"""The current findings in how rows reach a trainer, shown with TRL and transformers alone."""

import datasets
import pytest
import transformers
import trl

from tests.upstream.test_reproductions import WORDS, model, tokenizer
from tests.upstream.test_rollouts_and_images import PLAIN

PAIR = {"prompt": "b", "chosen": " c", "rejected": " d"}


def with_instruction(batch):
    return batch | {"prompt": [f"a {prompt}" for prompt in batch["prompt"]]}


def reward_model():
    config = model().config
    config.num_labels, config.pad_token_id = 1, 0
    return transformers.LlamaForSequenceClassification(config)


def first_row(name, rows, folder):
    models = (
        {"model": reward_model()} if name == "Reward" else {"model": model(), "ref_model": model()}
    )
    trainer = getattr(trl, f"{name}Trainer")(
        **models,
        args=getattr(trl, f"{name}Config")(folder, **PLAIN),
        train_dataset=rows,
        processing_class=tokenizer(),
    )
    batch = trainer.data_collator([trainer.train_dataset[0]])
    return " ".join(WORDS[token] for token in batch["input_ids"][0])


@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_a_transform_is_applied_again_by_each_map(name, tmp_path):
    row = {"prompt": "b", "completion": " c", "label": True} if name == "KTO" else PAIR
    rows = datasets.Dataset.from_list([row])
    assert first_row(name, rows.with_transform(with_instruction), tmp_path) == "a a b c <eos>"
    assert first_row(name, rows.map(with_instruction, batched=True), tmp_path) == "a b c <eos>"


ROWS = [{"input_ids": [3, 4]}, {"input_ids": [5, 6, 3]}]


@pytest.mark.parametrize(("dispatch_batches", "offsets"), [(None, [0]), (False, [0, 2, 5])])
def test_dispatching_a_stream_cuts_a_flat_batchs_offsets(dispatch_batches, offsets, tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    given = {"accelerator_config": {"dispatch_batches": dispatch_batches}, "max_steps": 1, **PLAIN}
    config = trl.SFTConfig(tmp_path, padding_free=True, max_length=None, **given)
    sft = trl.SFTTrainer(model(), config, None, rows, rows.to_iterable_dataset(), tokenizer())
    plain = transformers.Trainer(
        model(),
        transformers.TrainingArguments(tmp_path, **given),
        transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
        rows.to_iterable_dataset(),
    )
    for loader in (sft.get_eval_dataloader(), plain.get_train_dataloader()):
        assert next(iter(loader))["cu_seq_lens_q"].unique().tolist() == offsets


def test_a_dict_that_is_passed_to_evaluate_is_packed_twice(tmp_path):
    def positions(given):
        trainer.evaluate(given)
        return seen.pop()

    rows, seen = datasets.Dataset.from_list(ROWS), []
    config = trl.SFTConfig(tmp_path, packing=True, **PLAIN)
    trainer = trl.SFTTrainer(model(), config, None, rows, processing_class=tokenizer())
    trainer.model.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["position_ids"].tolist()), with_kwargs=True
    )
    assert positions({"held_out": rows}) == [[0, 1, 2, 3, 4]]
    assert positions(rows) == [[0, 1, 2, 0, 1]]


@pytest.mark.parametrize(("processes", "packs"), [(2, 2), (None, 1)])
def test_each_process_packs_its_own_part(processes, packs, tmp_path):
    config = trl.SFTConfig(tmp_path, packing=True, dataset_num_proc=processes, **PLAIN)
    rows = datasets.Dataset.from_list(ROWS)
    trainer = trl.SFTTrainer(model(), config, None, rows, processing_class=tokenizer())
    assert len(trainer.train_dataset) == packs
