"""Configs in the shapes that public recipes have, and what TRL would stop on."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from jobs import chat, data_pass, flagged, jsonl, read_config, split, words, write_job

import seqcheck
from seqcheck import Layout
from seqcheck.preflighting.config import launch
from seqcheck.preflighting.data.preparation import processes
from seqcheck.tiny.models import CHAT_TEMPLATE, tiny_config, tiny_tokenizer

PAIR = {"prompt": words(2), "chosen": words(2, 50), "rejected": words(1, 60)}
LONG_PAIR = PAIR | {"prompt": words(9)}
NO_TARGET = ("has-supervision", "no target")
HOUSEKEEPING = """
model_name_or_path: model
model_revision: main
dtype: bfloat16
attn_implementation: flash_attention_2
bf16: true
gradient_accumulation_steps: 8
gradient_checkpointing: true
gradient_checkpointing_kwargs: {use_reentrant: false}
hub_model_id: someone/something
hub_strategy: every_save
learning_rate: 2.0e-05
log_level: info
logging_steps: 5
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
max_steps: -1
output_dir: data/run
push_to_hub: true
report_to: [wandb]
save_strategy: "steps"
seed: 42
"""
RECIPES = {
    "handbook": f"""
chat_template: "{CHAT_TEMPLATE}"
dataset_mixture:
  datasets: [{{id: chats, config: default, split: train, columns: [messages], weight: 1.0}}]
  test_split_size: 1
  seed: 0
dataset_num_proc: 12
do_eval: true
eval_strategy: epoch
""",
    "older handbook": "dataset_mixer: {chats: 1.0}\ndataset_splits: [train, test]\n"
    "dataset_configs: null\npreprocessing_num_workers: 12",
    "open-r1": "dataset_name: chats\ndataset_config: default\ndataset_num_proc: 48\n"
    "eos_token: <eos>\neval_strategy: 'no'\nmax_length: 32768\nuse_liger_kernel: true\n"
    "callbacks: [push_to_hub_revision]\nbenchmarks: [math_500]",
    "trl": "dataset_name: chats\neval_strategy: steps\neval_steps: 100\npacking: true\n"
    "use_peft: true\nlora_r: 32\nlora_target_modules: all-linear\nnum_processes: 4\n"
    "accelerate_config: zero2\nenv: {WANDB_MODE: offline}",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained("model")
    tiny_config().save_pretrained("model")
    Path("chats").mkdir()
    Path("chats/train.jsonl").write_text(jsonl(chat(n, 2) for n in range(1, 5)))
    Path("chats/test.jsonl").write_text(jsonl([chat(7, 2)]))
    return tmp_path


def preflight(text, **options):
    Path("job.yaml").write_text(text)
    return seqcheck.preflight("job.yaml", data_only=True, **options)


@pytest.mark.parametrize("name", RECIPES)
def test_a_sound_recipe_passes(folder, name):
    report = preflight(HOUSEKEEPING + RECIPES[name])
    assert (flagged(report), report.exit_code, report.data.records) == ({}, 0, 4)
    assert any("seqcheck preflight" in note for note in report.data.notes) == (name != "trl")
    assert not Path("data").exists()


def test_all_that_would_stop_trl_is_reported_at_once(folder):
    text = (
        "model_name_or_path: model\ndataset_name: chats\ndataset_test_split: dev\n"
        "eval_strategy: epoch\nmax_seq_length: 6\nwarmup_ratio: 0.1\nlr_scheduler_type: cosin\n"
        "use_peft: true\nlora_target_modules: [c_attn]\n"
    )
    report = preflight(text)
    causes = ["removed keys", "missing split", "settings refused", "LoRA targets"]
    assert [failure.cause for failure in report.failures] == causes
    assert "max_seq_length: use max_length." in report.failures[0].message
    assert report.data.max_length == 6 and ("truncation-per-example", "cut") in flagged(report)
    with pytest.raises(seqcheck.CannotCheck, match=r"(?s)'packng'.*whole number.*warmup.*c_attn"):
        preflight(text + "packng: true\nseed: x")


@pytest.mark.parametrize(
    ("text", "cause", "status"),
    [
        ("dataset_name: chats\ndataset_train_split: train_sft", "missing split", "failed"),
        ("dataset_name: chats\ndataset_train_split: 'train[:2]'", "missing split", "failed"),
        ("datasets: [{path: chats}]\neval_strategy: epoch", "missing split", "failed"),
        (
            f'dataset_name: chats\nchat_template_path: "{CHAT_TEMPLATE}"',
            "template as a path",
            "failed",
        ),
        ("dataset_name: chats\nfp16: true\nbf16: true", "two precisions", "failed"),
        ("dataset_name: chats\ndataset_streaming: true", "stream without max_steps", "failed"),
        ("dataset_name: chats\nuse_peft: true\nlora_task_type: CASUAL_LM", "LoRA task", "failed"),
        (
            "dataset_name: chats\nuse_peft: true\nlora_target_modules: [mlp]",
            "LoRA targets",
            "failed",
        ),
        ("dataset_name: chats\nload_in_4bit: true", "quantised without PEFT", "failed"),
        ("dataset_name: chats\nlora_r: 4", "LoRA unused", "warned"),
        ("dataset_name: chats\nuse_deepspeed: true", "launcher flag", "failed"),
        ("dataset_name: chats\nnnodes: 2\nnum_processes: 2", "two launchers", "failed"),
        (
            "dataset_name: chats\nuse_peft: true\nlora_target_modules: [q_proj, fc]",
            "LoRA target unused",
            "warned",
        ),
        ("dataset_name: chats\nmy_flag: 1\nmax_lenght: 3", "unknown key max_lenght", "warned"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_problem_in_the_config_is_named(folder, text, cause, status):
    report = preflight(f"model_name_or_path: model\n{text}")
    assert [(r.cause, r.status) for r in report.results if r.is_finding] == [(cause, status)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "says"), [("warmup_ratio: 0.1", "--warmup_ratio"), ("use_deepspeed: true", "True")]
)
def test_trl_does_stop_on_those(folder, line, says):
    Path("job.yaml").write_text(f"use_cpu: true\nbf16: false\n{line}")
    command = [Path(sys.executable).with_name("trl"), "sft", "--config", "job.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode and says in done.stderr and "dataset_name" not in done.stderr


@pytest.mark.parametrize("record", [chat(1, 1), {"chosen": chat(1, 1), "rejected": chat(1, 2)}])
def test_a_prompt_of_text_beside_whole_chats(tmp_path, record):
    record = {
        key: value if key == "messages" else value["messages"] for key, value in record.items()
    }
    report = data_pass(tmp_path, [record | {"prompt": words(1)}])
    assert [failure.cause for failure in report.failures] == ["prompt beside chats"]
    assert report.data.trained


def test_evaluation_data_is_judged_and_held_against_the_training_data(folder):
    Path("chats/test.jsonl").write_text(jsonl([chat(1, 1), chat(2, 2), chat(9, 1)]))
    text = "model_name_or_path: model\ndataset_name: chats\nmax_length: 9\neval_strategy: epoch"
    report = preflight(f"{text}\nassistant_only_loss: true")
    assert flagged(report) == {("evaluation-held-out", "overlap"): (2,), NO_TARGET: (3,)}
    assert {r.target for r in report.results if r.is_finding} == {"evaluation data"}
    assert report.data.views[-1].title == "Evaluation record 3 (has-supervision)"


def test_a_random_split_of_repeated_records(tmp_path):
    records = [chat(1, 1), chat(1, 2), chat(1, 1)]
    report = data_pass(tmp_path, records, test_split_size=0.3, eval_strategy="epoch")
    assert flagged(report) == {("evaluation-held-out", "repeated"): (1, 3)}


LABELLED = [
    split(2, 2) | {"label": True},
    split(9, 1) | {"label": False},
    split(1, 1) | {"label": False},
]


@pytest.mark.parametrize(
    ("records", "keys", "trained"),
    [
        (LABELLED, {}, 5),
        ([PAIR, LONG_PAIR], {"desirable_weight": 1.0}, 5),
        ([PAIR, LONG_PAIR], {"center_rewards_coefficient": 0.01}, 7),
        ([PAIR, LONG_PAIR], {"output_dir": "qwen-reward"}, 7),
        ([PAIR, LONG_PAIR], {"options": {"trainer": "reward", "rows": [1]}}, 7),
    ],
    ids=["kto", "kto of pairs", "reward", "reward by name", "reward by flag"],
)
def test_kto_and_reward_jobs(tmp_path, records, keys, trained):
    report = data_pass(tmp_path, records, max_length=8, **keys)
    assert (flagged(report), report.data.trained) == ({NO_TARGET: (2,)}, trained)
    assert report.data.views[0].title.startswith("Record 1")


@pytest.mark.long
@pytest.mark.parametrize(("kind", "records"), [("kto", LABELLED[::2]), ("reward", [PAIR] * 2)])
def test_their_own_trainers_run(tmp_path, kind, records):
    report = data_pass(tmp_path, records, options={"trainer": kind, "data_only": False})
    assert report.exit_code == 0 and {r.target for r in report.results} == {"data", f"trl.{kind}"}


@pytest.mark.parametrize(
    ("records", "keys", "says"),
    [
        ([split(1, 1)], {"num_generations": 4, "max_length": 8, "reward_funcs": []}, "which GRPO"),
        ([split(1, 1)], {"lmbda": 0.5, "seq_kd": False, "packing": True}, "for GKD"),
        ([PAIR], {"simpo_gamma": 0.5, "beta": 2.0}, "for CPO"),
        ([PAIR], {"beta": 0.1, "output_dir": "zephyr-orpo"}, "for ORPO"),
        ([PAIR], {"base_model": "a", "sequence_len": 8}, "Axolotl.*\n.*axolotl train"),
        ([PAIR], {"stage": "dpo", "cutoff_len": 8}, "LLaMA-Factory.*\n.*seqcheck preflight"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_another_kind_of_job_is_not_taken_for_one_of_these(tmp_path, records, keys, says):
    with pytest.raises(seqcheck.CannotCheck, match=says):
        data_pass(tmp_path, records, **keys)


@pytest.mark.parametrize(
    ("keys", "ranks", "engine"),
    [
        ({"accelerate_config": "zero3", "num_processes": 2}, 2, "zero3"),
        ({"config_file": "mine.yaml"}, 6, "ddp"),
        ({"nproc_per_node": "gpu"}, 2, "ddp"),
        ({"nproc_per_node": 4, "nnodes": "1:3"}, 12, "ddp"),
        ({"nnodes": 3}, 6, "ddp"),
        ({"use_deepspeed": True, "zero_stage": 3, "num_processes": 4}, 4, "zero3"),
        ({"fsdp": True, "fsdp_config": {"version": 1}}, 1, "fsdp1"),
        ({"fsdp": True}, 1, "fsdp2"),
    ],
    ids=str,
)
def test_launcher_keys(tmp_path, monkeypatch, keys, ranks, engine):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    (tmp_path / "mine.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 6")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(keys))
    read = read_config(tmp_path / "job.yaml")
    assert not read.foreign and launch.read(read, None) == (Layout(dp=ranks), engine)


def test_only_as_many_processes_as_help(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    assert [processes(n) for n in (8, 19_999, 50_000, 10**6)] == [None, None, 5, 16]
    assert processes(10**6, most=1) is None


@pytest.mark.parametrize(
    ("records", "flags", "code", "opens"),
    [
        ([split(2, 2)], ["--strict"], 0, "READY."),
        ([split(2, 2), split(9, 1)], [], 0, "REVIEW."),
        ([split(2, 2), split(9, 1)], ["--strict"], 1, "DO NOT LAUNCH."),
    ],
)
def test_the_report_opens_with_a_verdict(cli, records, flags, code, opens):
    tiny_tokenizer().save_pretrained("words")
    write_job(".", records, max_length=8)
    done = cli("preflight", "--config", "job.yaml", "--tokenizer", "words", "--data-only", *flags)
    assert done.exit_code == code and done.stdout.startswith(opens)
    assert ("Set max_length: 64" in done.stdout.split("\n\n")[0]) == (len(records) > 1)


def test_wrapped_packing_is_explained(tmp_path):
    report = data_pass(tmp_path, [split(2, 2)] * 4, packing=True, packing_strategy="wrapped")
    assert any("runs the examples together" in note for note in report.data.notes)


def test_a_loss_that_the_trainer_lacks(tmp_path):
    assert data_pass(tmp_path, [PAIR], loss_type=["sigmoid", "sft"]).exit_code == 0
    assert data_pass(tmp_path, [PAIR], loss_type="sigmod").failures[0].cause == "unknown loss"


PROMPTS = [{"prompt": chat(n, 1)["messages"][:1]} for n in (1, 2, 30, 3)]
GRPO = {"reward_funcs": ["accuracy_reward"], "num_generations": 4, "max_completion_length": 8}


@pytest.mark.parametrize(
    ("keys", "found"),
    [
        ({"beta": 0.04, "use_vllm": True}, {}),
        ({"model_name_or_path": "short"}, {("length-bounded", "no room to complete"): (3,)}),
        ({"num_processes": 4}, {("no-crash", "no data"): ()}),
        ({"per_device_train_batch_size": 1, "num_processes": 4}, {}),
        ({"per_device_train_batch_size": 1}, {("no-crash", "ranks unknown"): ()}),
        ({"reward_funcs": ["accuracy"]}, {("no-crash", "reward function"): ()}),
        ({"max_prompt_length": 5}, {("no-crash", "removed keys"): ()}),
    ],
    ids=str,
)
def test_a_grpo_job(tmp_path, keys, found):
    tiny_config(max_position_embeddings=20).save_pretrained(tmp_path / "short")
    report = data_pass(tmp_path, PROMPTS, **GRPO | keys)
    assert flagged(report) == found and (report.data.tokens, report.data.trained) == (44, 0)
    assert report.data.views[0].spans[0].text == "<user> t20; <assistant>"


def test_groups_that_the_ranks_cannot_hold(tmp_path):
    report = data_pass(tmp_path, PROMPTS, **GRPO, per_device_train_batch_size=1, num_processes=3)
    assert "divisible by num_generations" in report.failures[0].message


@pytest.mark.long
def test_a_grpo_job_is_trained(tmp_path):
    report = data_pass(tmp_path, PROMPTS, **GRPO, loss_type="dr_grpo", options={"data_only": False})
    (weights,) = [r for r in report.results if r.rule == "gradient-matches"]
    assert (weights.target, weights.status) == ("trl.grpo", "passed") and report.exit_code == 0
