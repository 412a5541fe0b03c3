"""Each current finding in TRL and transformers, shown with those libraries alone.

These assert what the libraries do today, not what they should. One that fails has been fixed
upstream: remove it, with its entries in properties/known-findings.json and results/findings.md.
"""

import accelerate
import datasets
import pyarrow
import pytest
import tokenizers
import torch
import transformers
import trl
from PIL import Image
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

WORDS = ["<pad>", "<eos>", "<image>", "a", "b", "c", "d"]


def tokenizer(**options):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", **options
    )


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=8, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def sft(tmp_path):
    def build(rows, **options):
        plain = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
        config = trl.SFTConfig(tmp_path, **plain, **options)
        return trl.SFTTrainer(
            model(), config, None, datasets.Dataset.from_list(rows), processing_class=tokenizer()
        )

    return build


@pytest.mark.parametrize("undoing", [{"attention_mask": torch.ones(1, 4)}, {"use_cache": True}])
def test_a_mask_or_the_cache_undoes_packed_positions(undoing):
    batch = transformers.DataCollatorWithFlattening()(
        [{"input_ids": [3, 4]}, {"input_ids": [5, 6]}]
    )
    llama, batch = model(), batch | {"use_cache": False}
    alone = llama(torch.tensor([[5, 6]])).logits
    assert torch.allclose(llama(**batch).logits[:, 2:], alone, atol=1e-5)
    assert not torch.allclose(llama(**batch | undoing).logits[:, 2:], alone, atol=0.1)


def test_accelerates_cp_hooks_undo_packed_positions():
    batch = transformers.DataCollatorWithFlattening()(
        [{"input_ids": [3, 4]}, {"input_ids": [5, 6]}]
    )
    llama, padded = model(), {"input_ids": torch.tensor([[5, 6, 0, 0]])}
    alone = llama(torch.tensor([[5, 6]])).logits
    accelerate.big_modeling._attach_context_parallel_hooks(llama)
    assert not torch.allclose(llama(**batch, use_cache=False).logits[:, 2:], alone, atol=0.1)
    assert torch.allclose(llama(**padded).logits[:, :2], alone, atol=1e-5)


@pytest.mark.parametrize(("loss_type", "share"), [(None, 2 / 3), ("ForCausalLM", 1)])
def test_gpt2s_loss_is_divided_by_a_count_that_includes_first_labels(tmp_path, loss_type, share):
    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    gpt2 = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, **quiet)
    )
    gpt2.loss_type = loss_type or gpt2.loss_type
    ids = torch.tensor([[3, 4, 5]])
    due = gpt2(ids, labels=ids).loss.item()
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, save_strategy="no"
    )
    rows = [{"input_ids": ids[0], "labels": ids[0]}]
    trained = transformers.Trainer(gpt2, arguments, train_dataset=rows).train()
    assert trained.training_loss == pytest.approx(due * share)


@pytest.mark.parametrize("collator", ["Seq2Seq", "LanguageModeling"])
def test_left_padding_predicts_the_first_token(collator):
    rows = [{"input_ids": [3, 4], "labels": [3, 4]}, {"input_ids": [3, 5, 6], "labels": [3, 5, 6]}]
    options = {}
    if collator == "LanguageModeling":
        rows, options = [{"input_ids": row["input_ids"]} for row in rows], {"mlm": False}
    collate = getattr(transformers, f"DataCollatorFor{collator}")(
        tokenizer(padding_side="left"), **options
    )
    batch = collate(rows)
    assert (batch["attention_mask"][0, 0], batch["labels"][0, 1]) == (0, 3)
    collate.tokenizer.padding_side = "right"
    assert collate(rows)["labels"][0].tolist() == [3, 4, -100]


def test_vision_dpo_pads_before_it_cuts_and_keeps_a_pair_with_no_target():
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, tokenizer(), patch_size=8, image_token="<image>"
    )
    row = {
        "prompt": "<image> a",
        "chosen": " b" * 98,
        "rejected": " c",
        "images": [Image.new("RGB", (8, 8))],
    }
    batch = DataCollatorForVisionPreference(processor, max_length=2)([row])
    ids = batch["input_ids"]
    assert (ids.numel(), ids.untyped_storage().nbytes() // ids.element_size()) == (4, 200)
    assert torch.equal(ids[0], ids[1]) and not batch["completion_mask"].any()
    whole = DataCollatorForVisionPreference(processor, max_length=None)([row])
    assert whole["completion_mask"].any(dim=1).all()


def test_packing_keeps_an_example_whose_prompt_fills_the_limit(sft):
    trainer = sft([{"prompt": "a b", "completion": " c"}], max_length=2, packing=True)
    assert trainer.train_dataset[0]["labels"] == [-100, -100]
    rows = datasets.Dataset.from_list([{"input_ids": [3, 4, 5], "labels": [-100, -100, 5]}])
    assert trl.pack_dataset(rows, 2)[0]["labels"] == [-100, -100]
    both = [{"prompt": prompt, "completion": " c"} for prompt in ("a b", "a")]
    assert sft(both, max_length=2).train_dataset["labels"] == [[-100, 5]]


def test_the_filter_counts_a_first_label_as_a_target(sft):
    trainer = sft([{"input_ids": [3, 4, 5], "labels": [3, -100, 5]}], max_length=2)
    assert trainer.train_dataset[0]["labels"] == [3, -100]
    masked = [{"input_ids": [3, 4, 5], "labels": [-100, second, 5]} for second in (-100, 4)]
    assert sft(masked, max_length=2).train_dataset["labels"] == [[-100, 4]]


def test_empty_rows_crash(sft):
    empty = {"input_ids": [], "labels": []}
    with pytest.raises(RuntimeError, match="Long, Int"):
        sft([empty, {"input_ids": [3], "labels": [3]}], padding_free=True, max_length=None).train()
    with pytest.raises(pyarrow.ArrowNotImplementedError):
        trl.pack_dataset(datasets.Dataset.from_list([empty]), 2)
    with pytest.raises(ValueError, match="seq_lengths"):
        trl.pack_dataset(datasets.Dataset.from_list([empty]).select([]), 2)
    with pytest.raises(ValueError, match="every example is empty"):
        transformers.DataCollatorWithFlattening()([empty])
    with pytest.raises(RuntimeError):
        model()(**transformers.DataCollatorForSeq2Seq(tokenizer())([empty]))


def trainer(folder, rows, **options):
    """A Trainer, and a list that gains the length of each row that it trains on."""
    seen = []

    class Watched(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            seen.extend(inputs["attention_mask"].sum(1).tolist())
            return super().training_step(model, inputs, *args)

    options = {"per_device_train_batch_size": 1, "num_train_epochs": 2, "save_steps": 1} | options
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return Watched(model(), arguments, collator, rows, rows), seen


def of_lengths(*lengths):
    rows = [{"input_ids": [3, 4, 5, 6, 3, 5, 4, 6, 3][:n]} for n in lengths]
    return datasets.Dataset.from_list([row | {"labels": row["input_ids"]} for row in rows])


def test_the_evaluation_loss_depends_on_the_batch_size(tmp_path):
    small, whole = (
        trainer(tmp_path, of_lengths(2, 9), per_device_eval_batch_size=size)[0].evaluate()
        for size in (1, 2)
    )
    assert small["eval_loss"] != pytest.approx(whole["eval_loss"], abs=0.01)


@pytest.mark.parametrize(
    ("streams", "options", "step", "goes_on"),
    [
        (False, {}, 9, True),
        (False, {"train_sampling_strategy": "group_by_length"}, 9, False),
        (True, {"max_steps": 16}, 1, True),
        (True, {"max_steps": 16}, 9, False),
    ],
)
def test_a_resumed_run_can_take_other_batches(tmp_path, streams, options, step, goes_on):
    rows = of_lengths(*range(2, 10))
    rows = rows.to_iterable_dataset() if streams else rows
    (first, whole), (second, rest) = (trainer(tmp_path, rows, **options) for _ in range(2))
    first.train()
    second.train(str(tmp_path / f"checkpoint-{step}"))
    assert (rest == whole[step:]) == goes_on


@pytest.mark.parametrize(
    ("strategy", "seeds", "follows"),
    [
        ("batch_rebalance", ["seed", "data_seed"], False),
        ("group_by_length", ["data_seed"], False),
        ("group_by_length", ["seed"], True),
        ("random", ["data_seed"], True),
    ],
)
def test_some_samplers_ignore_a_seed(tmp_path, strategy, seeds, follows):
    def order(seed):
        options = {"train_sampling_strategy": strategy, **dict.fromkeys(seeds, seed)}
        loader = trainer(tmp_path, of_lengths(*range(2, 10)), **options)[0].get_train_dataloader()
        return [batch["labels"].numel() for batch in loader]

    assert (order(0) != order(1)) == follows


@pytest.mark.parametrize(
    ("name", "answers"),
    [("KTO", {"completion": " d", "label": True}), ("DPO", {"chosen": " d", "rejected": " a"})],
)
def test_nothing_can_be_precomputed_once_every_row_is_filtered_out(tmp_path, name, answers):
    rows = datasets.Dataset.from_list([{"prompt": "a b c", **answers}])
    config = getattr(trl, f"{name}Config")(
        tmp_path, use_cpu=True, bf16=False, max_length=2, precompute_ref_log_probs=True
    )
    with pytest.raises(ValueError, match="non-empty"):
        getattr(trl, f"{name}Trainer")(
            model(), model(), config, train_dataset=rows, processing_class=tokenizer()
        )
