"""Each finding in axolotl and ms-swift, and its workaround, without seqcheck."""

import copy

import pytest
import torch
from axolotl.utils import collators
from axolotl.utils.ctx_managers.sequence_parallel import apply_sequence_parallelism
from datasets import Dataset
from swift.template import Template, TemplateMeta
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate("PEabcdef")}, "P"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="P", eos_token="E", model_input_names=names
    )


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))


def row(*ids, first_label=True):
    labels = [ids[0] if first_label else -100, *ids[1:]]
    return {"input_ids": [*ids], "labels": labels, "attention_mask": [1] * len(ids)}


def targets(batch):
    """Each (token, what it is trained to predict), once the loss has shifted the labels."""
    tokens, labels = batch["input_ids"][:, :-1].flatten(), batch["labels"][:, 1:].flatten()
    return [pair for pair in zip(tokens.tolist(), labels.tolist(), strict=True) if pair[1] != -100]


def test_axolotl_loses_a_target_at_each_context_parallel_cut():
    model, ids = llama(), torch.tensor([[2, 3, 4, 5]])

    def scored(**extra):
        """How many positions the model's own loss sends a gradient to, over both ranks."""
        count = 0
        for rank in (0, 1):
            batch = {"input_ids": ids, "labels": ids, **extra}
            output = model(**apply_sequence_parallelism(batch, rank, 2, 1, None)[0])
            (gradient,) = torch.autograd.grad(output.loss, output.logits)
            count += int(gradient.any(-1).sum())
        return count

    assert scored() == 2
    assert scored(shift_labels=torch.tensor([[3, 4, 5, -100]])) == 3


def test_axolotl_weighs_context_parallel_shards_and_not_tokens():
    """Its trainer gives the model no token count, and DDP takes the mean of the ranks."""
    model = llama()
    ids = torch.tensor([[2, 3, 4, 0, 0, 0]])

    def gradient(ranks):
        total = 0
        for rank in range(ranks):
            batch = {"input_ids": ids, "labels": ids.where(ids > 0, -100)}
            loss = model(**apply_sequence_parallelism(batch, rank, ranks, 1, None)[0]).loss
            total += torch.autograd.grad(loss, model.lm_head.weight)[0]
        return total / ranks

    torch.testing.assert_close(gradient(2), gradient(1) / 2)


def test_axolotl_trains_across_packed_examples(tokenizer):
    collate = collators.V2BatchSamplerDataCollatorForSeq2Seq(tokenizer)
    assert targets(collate([row(2), row(3)])) == [(2, 3)]
    assert targets(collate([row(2), row(3, first_label=False)])) == []


def test_axolotl_cannot_pack_a_column_of_scalars(tokenizer):
    collate = collators.V2BatchSamplerDataCollatorForSeq2Seq(tokenizer)
    with pytest.raises(ValueError, match="zero-dimensional"):
        collate([row(2) | {"id": 7}])
    assert collate([row(2)])["input_ids"].tolist() == [[2]]


def test_axolotl_trains_left_padding_to_predict(tokenizer):
    tokenizer.padding_side = "left"
    collate = collators.DataCollatorForSeq2Seq(tokenizer)
    assert targets(collate([row(2, 3), row(4)])) == [(2, 3), (0, 4)]
    assert targets(collate([row(2, 3), row(4, first_label=False)])) == [(2, 3)]


def test_axolotl_leaves_its_padding_in_the_rows(tokenizer):
    collate, rows = collators.DataCollatorForSeq2Seq(tokenizer), [row(2), row(3, 4)]
    collate(copy.deepcopy(rows))
    assert collate(rows[:1])["labels"].shape == (1, 1)
    collate(rows)
    later = collate(rows[:1])
    assert (later["input_ids"].shape, later["labels"].shape) == ((1, 1), (1, 2))


def test_axolotls_dpo_collator_does_not_fit_trls_trainer(tokenizer, tmp_path):
    def train(collator):
        config = DPOConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, save_strategy="no")
        pairs = Dataset.from_list([{"prompt": "a", "chosen": " b ", "rejected": " c "}])
        return DPOTrainer(
            llama(), llama(), config, collator, train_dataset=pairs, processing_class=tokenizer
        ).train()

    with pytest.raises(ValueError, match="input_ids"):
        train(collators.AxolotlDPODataCollatorWithPadding(pad_token_id=0, pad_to_multiple_of=8))
    assert train(None).global_step == 1


def swift_template(tokenizer, **options):
    template = Template(None, TemplateMeta("plain", [], ["{{QUERY}}"], None), **options)
    template.processor = tokenizer
    template.set_mode("train")
    return template


def test_swift_leaves_its_padding_in_the_rows(tokenizer):
    template = swift_template(tokenizer, sequence_parallel_size=2)
    template.use_megatron, rows = True, [{"input_ids": [2], "labels": [-100]}]
    copied = [template.data_collator(copy.deepcopy(rows))["seq_lens"] for _ in range(2)]
    shared = [template.data_collator(rows)["seq_lens"] for _ in range(2)]
    assert (copied, shared) == ([[1], [1]], [[1], [4]])


def test_swift_replaces_the_list_that_it_is_given(tokenizer):
    template = swift_template(tokenizer, padding_free=True)
    rows = [{"input_ids": [2], "labels": [-100], "length": 1}]
    template.data_collator(list(rows))
    template.data_collator(rows)
    with pytest.raises(KeyError, match="length"):
        template.data_collator(rows)
