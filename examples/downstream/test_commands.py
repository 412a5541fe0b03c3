"""Each finding of `seqcheck run` in axolotl and ms-swift, and its workaround, without seqcheck."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file
from swift.dataloader import BatchSamplerShard
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from seqcheck.environments.building import environment

ROWS = [[2, 3, 1], [4, 5, 6, 7, 4, 6, 5, 7, 1]]


@pytest.fixture
def axolotl_update(tmp_path):
    """What `axolotl train` adds to the head in one SGD step on the two rows."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes, **ids))
    model.save_pretrained(tmp_path / "model")
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate("PEabcdef")}, "P"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="P", eos_token="E")
    tokenizer.save_pretrained(tmp_path / "model")
    rows = ({"input_ids": row, "labels": row, "attention_mask": [1] * len(row)} for row in ROWS)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # seqcheck only installs the packages. None of it runs in the command.
    packages = environment(("axolotl==0.19.0",), (), print).overlay
    path = f"{packages}:{os.path.abspath('.downstream/for-axolotl')}"
    variables = {**os.environ, "PYTHONPATH": path, "AXOLOTL_DO_NOT_TRACK": "1"}

    def update(batch, accumulation):
        config = {
            "base_model": "model",
            "datasets": [{"path": "rows.jsonl", "ds_type": "json", "type": None}],
            "output_dir": f"out-{batch}",
            "micro_batch_size": batch,
            "gradient_accumulation_steps": accumulation,
            "sequence_len": 16,
            "optimizer": "sgd",
            "learning_rate": 1.0,
            "lr_scheduler": "constant",
            "warmup_steps": 0,
            "max_grad_norm": 1000,
            "bf16": False,
            "dataset_num_proc": 1,
        }
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "axolotl.cli.train", "job.yaml"]
        subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=600)
        trained = load_file(tmp_path / f"out-{batch}/model.safetensors")
        return trained["lm_head.weight"] - model.lm_head.weight

    return model, update


def test_axolotl_takes_a_mean_of_micro_batch_means(axolotl_update):
    model, update = axolotl_update
    losses = (model(ids := torch.tensor([row]), labels=ids).loss for row in ROWS)
    short, long = (-torch.autograd.grad(loss, model.lm_head.weight)[0] for loss in losses)
    by_token, by_batch = 0.2 * short + 0.8 * long, (short + long) / 2
    assert (by_token - by_batch).norm() > 0.3 * by_token.norm()
    assert torch.allclose(update(batch=1, accumulation=2), by_batch, atol=1e-5)
    assert torch.allclose(update(batch=2, accumulation=1), by_token, atol=1e-5)


@pytest.mark.parametrize(("rows", "seen"), [(3, 2), (4, 4)])
def test_swift_drops_the_rows_that_the_ranks_do_not_divide(rows, seen):
    def of(rank):
        kind = type("OnRank", (BatchSamplerShard,), {"rank": rank, "world_size": 2})
        return kind(rows, batch_size=1, shuffle=False, drop_last=False, data_seed=0)

    assert sum(len(batch) for rank in (0, 1) for batch in of(rank)) == seen
