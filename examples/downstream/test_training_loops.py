"""Findings in trainers' loops and in libraries' example scripts, with their workarounds.

No package ships the examples of Accelerate and transformers, so those tests make the same calls.
"""

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.demos import LightningTransformer
from litgpt import GPT, Config
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data.base import get_sft_collate_fn
from litgpt.finetune.full import fit
from llamafactory.v1.core.utils.rendering import Renderer
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes))


def watch(head):
    """Return a list that gets the label and the weight of each position that is trained."""
    trained = []

    def note(gradient, logits):
        for own, odds in zip(gradient.flatten(0, 1), logits.flatten(0, 1).softmax(-1), strict=True):
            if own.any():
                label = int(own.argmin())
                trained.append((label, float(own[label] / (odds[label] - 1))))

    def hook(module, given, logits):
        if logits.requires_grad:
            logits.register_hook(lambda gradient: note(gradient, logits.detach()))

    head.register_forward_hook(hook)
    return trained


@pytest.mark.parametrize(("micro_batch", "short", "long"), [(1, 1 / 4, 1 / 16), (2, 0.1, 0.1)])
def test_litgpt_takes_a_mean_of_micro_batch_means(tmp_path, micro_batch, short, long):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
    counts = {"raw": 1, "raw_plus_prompt_template": 1}
    ids = (torch.full((3,), 2), torch.full((9,), 3))
    rows = [{"input_ids": each, "labels": each, "token_counts": counts} for each in ids]
    loader = DataLoader(rows, micro_batch, collate_fn=get_sft_collate_fn())
    model = GPT(Config(block_size=16, n_layer=1, n_embd=8, n_head=1, padded_vocab_size=8))
    trained = watch(model.lm_head)
    fabric = lightning.Fabric(accelerator="cpu", devices=1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state |= {"iter_num": 0, "step_count": 0}
    train = TrainArgs(global_batch_size=2, micro_batch_size=micro_batch, epochs=1)
    fit(fabric, state, loader, loader, 1, False, tmp_path, tmp_path, train, EvalArgs(), None)
    assert state["step_count"] == 1
    assert dict(trained) == pytest.approx({2: short, 3: long}, rel=1e-4)


WORDS = ["<|im_start|>", "<|im_end|>", "user", "assistant", "question", "answer"]


@pytest.fixture
def v1_row():
    """What LLaMA-Factory's v1 trainer makes of one question and its answer."""
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "user"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(WORDS[:2])
    renderer = Renderer("qwen3_nothink", PreTrainedTokenizerFast(tokenizer_object=backend))
    turns = {"user": "question", "assistant": "answer"}
    chat = [{"role": k, "content": [{"type": "text", "value": v}]} for k, v in turns.items()]
    return renderer.process_samples([{"messages": chat}])[0]


def test_llamafactory_v1_trains_on_the_header_of_an_answer(v1_row):
    trained = [WORDS[label] for label in v1_row["labels"] if label != -100]
    assert trained == ["<|im_start|>", "assistant", "answer", "<|im_end|>"]


def test_llamafactory_v1_counts_positions_from_1_which_a_rotary_model_does_not_mind(v1_row):
    ids = torch.tensor([v1_row["input_ids"]])
    positions = torch.tensor([v1_row["position_ids"]])
    assert positions[0, 0] == 1
    model = llama()
    assert torch.allclose(model(ids, position_ids=positions).logits, model(ids).logits, atol=1e-6)


def test_labels_that_accelerates_example_shifts_are_shifted_again_by_the_model():
    def labels_trained(labels):
        model = llama()
        trained = watch(model.lm_head)
        model(input_ids=ids[:, :-1], labels=labels).loss.backward()
        return [label for label, _ in trained]

    ids = torch.tensor([[2, 3, 4, 5]])
    assert labels_trained(ids[:, 1:]) == [4, 5]
    assert labels_trained(ids[:, :-1]) == [3, 4]


@pytest.mark.parametrize(("drop_last", "weights"), [(False, {1 / 4, 1 / 8}), (True, {1 / 8})])
def test_the_loop_of_run_clm_no_trainer_overweighs_a_short_last_batch(drop_last, weights):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = llama()
    trained = watch(model.lm_head)
    blocks = DataLoader([torch.tensor([2, 3, 4])] * 7, 2, drop_last=drop_last)
    for ids in accelerator.prepare(blocks):
        with accelerator.accumulate(model):
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
    assert {round(weight, 4) for _, weight in trained} == weights


def test_lightnings_demo_transformer_is_given_the_tokens_that_it_is_scored_on():
    def first_prediction(text):
        ids = torch.tensor([text])
        return model(ids[:, :-1], ids[:, 1:])[0]

    model = LightningTransformer(vocab_size=8).eval()
    assert not torch.allclose(first_prediction([2, 3]), first_prediction([2, 4]), atol=0.01)
    # Its encoder has no mask either, so giving the decoder the inputs does not mend it.
    one, other = (model(ids, ids)[0] for ids in torch.tensor([[[2, 3]], [[2, 4]]]))
    assert not torch.allclose(one, other, atol=0.01)
