"""Each finding of `seqcheck run` in axolotl and ms-swift, and its workaround, without seqcheck."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from swift.dataloader import BatchSamplerShard
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from seqcheck.environments.building import environment

ROWS = [[2, 3, 1], [4, 5, 6, 7, 4, 6, 5, 7, 1]]
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc_per_node=2",
)


@pytest.fixture
def model(tmp_path):
    """A tiny Llama, which is also saved with its tokenizer in the folder `model`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes, **ids))
    model.save_pretrained(tmp_path / "model")
    words = Tokenizer(models.WordLevel({w: i for i, w in enumerate("PEabcdef")}, "P"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="P", eos_token="E")
    tokenizer.save_pretrained(tmp_path / "model")
    return model


@pytest.fixture
def chats(tmp_path):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))


@pytest.fixture
def error_of(tmp_path, model):
    """What a script prints on ranks, with these packages, if it fails."""

    def error_of(script, ranks, pins, beside=()):
        (tmp_path / "job.py").write_text(script)
        packages = environment(pins, beside, print).overlay
        variables = {**os.environ, "PYTHONPATH": str(packages), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *TORCHRUN, f"--nproc_per_node={ranks}", "job.py"]
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600
        )
        return done.stderr if done.returncode else None

    return error_of


@pytest.fixture
def update(tmp_path, model):
    """What `axolotl train` adds to the head in one SGD step on the two rows."""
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

    return update


def test_axolotl_takes_a_mean_of_micro_batch_means(model, update):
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


SWIFT_ON_CPUS = """
import accelerate
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
accelerate.PartialState(backend="gloo")  # With DeepSpeed and no GPU, it would see one rank.
from swift.pipelines import sft_main

sft_main()
"""


def test_swift_doubles_the_gradient_under_autotp(tmp_path, model, chats):
    (tmp_path / "job.py").write_text(SWIFT_ON_CPUS)

    def logged(transformers):
        pins = ("ms-swift==4.6.0", f"transformers=={transformers}")
        packages = environment(pins, ("deepspeed",), print).overlay
        words = f"""
            --model model --model_type llama --template default --dataset chats.jsonl --use_hf true
            --check_model false --tuner_type full --torch_dtype float32 --max_steps 1 --optim sgd
            --gradient_accumulation_steps 1 --dataloader_num_workers 0 --save_strategy no
            --output_dir {transformers} --add_version false --report_to none
            --accelerator_config {{"use_configured_state":true,"dispatch_batches":false}}
            --deepspeed zero2 --deepspeed_autotp_size 2 --fp16 false --bf16 false
        """
        variables = {**os.environ, "PYTHONPATH": str(packages), "GLOO_SOCKET_IFNAME": "lo"}
        variables["ACCELERATE_USE_DEEPSPEED"] = "true"
        command = [sys.executable, *TORCHRUN, "job.py", *words.split()]
        subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=600)
        return json.loads((tmp_path / transformers / "logging.jsonl").read_text().split("\n")[0])

    doubled = logged("5.19.0")
    right = logged("5.16.1")
    assert right["loss"] == pytest.approx(math.log(8), rel=0.1)
    for name in ("loss", "grad_norm"):
        assert doubled[name] == pytest.approx(2 * right[name], rel=1e-3)


@pytest.mark.parametrize(("dtype", "moves"), [("bfloat16", False), ("float32", True)])
def test_swifts_default_rate_never_moves_a_norm_in_bf16(tmp_path, model, chats, dtype, moves):
    packages = environment(("ms-swift==4.6.0",), (), print).overlay
    words = f"""
        --model model --model_type llama --template default --dataset chats.jsonl --use_hf true
        --check_model false --tuner_type full --torch_dtype {dtype} --bf16 true --use_cpu true
        --max_steps 100 --dataloader_num_workers 0 --output_dir out --add_version false
        --report_to none --fp16 false
    """
    command = [sys.executable, "-m", "swift.cli.sft", *words.split()]
    variables = {**os.environ, "PYTHONPATH": str(packages)}
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=600)
    trained = load_file(tmp_path / "out/checkpoint-100/model.safetensors")
    assert not trained["lm_head.weight"].equal(model.lm_head.weight.to(getattr(torch, dtype)))
    assert (trained["model.norm.weight"] != 1).any() == moves


def test_swifts_ring_attention_has_the_right_output_and_a_wrong_gradient():
    command = [sys.executable, *TORCHRUN, Path(__file__).with_name("swift_ring.py")]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(command, env=variables, timeout=600)
    errors = json.loads(printed.splitlines()[-1])
    assert errors.pop("output") < 0.002
    assert min(errors.values()) > 0.05


# On CPUs, `train()` would wrap the shards in DDP, so this takes the step's parts itself.
TRAINER_UNDER_TP = """
import accelerate
import torch.distributed
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # It refuses CPUs.
torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
model = AutoModelForCausalLM.from_pretrained("model", tp_plan="auto", device_mesh=mesh)
trainer = Trainer(model, TrainingArguments("out", use_cpu=True, save_strategy="no"))
ids = torch.tensor([[2, 3]])
model(input_ids=ids, labels=ids).loss.backward()
trainer._clip_grad_norm(model)
"""


def test_the_accelerate_that_axolotl_pins_cannot_clip_under_tp(error_of):
    pinned, newer = (
        error_of(TRAINER_UNDER_TP, 2, ("transformers==5.16.1", accelerate), ("datasets",))
        for accelerate in ("accelerate==1.13.0", "accelerate==1.16.0")
    )
    assert "in clip_grad_norm_" in pinned
    assert "mixed torch.Tensor and DTensor" in pinned
    assert newer is None


AS_AXOLOTL_LOADS = """
import torch.distributed
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
AutoModelForCausalLM.from_pretrained("model", tp_size=2, tp_plan="auto", device_mesh=mesh)
torch.distributed.destroy_process_group()
"""


def test_the_transformers_that_axolotl_pins_refuses_tp_beside_dp(error_of):
    assert "is not equal to world_size (4)" in error_of(
        AS_AXOLOTL_LOADS, 4, ("transformers==5.16.1",)
    )
    assert error_of(AS_AXOLOTL_LOADS, 4, ("transformers==5.5.4",)) is None
