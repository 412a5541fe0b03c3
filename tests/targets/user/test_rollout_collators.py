"""Users' collators of rollouts, in the layouts of TRL and verl, and `seqcheck run` on GRPO."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from verdicts import rules

import seqcheck
from seqcheck import reference
from seqcheck.command.runner import run


def left(rows, key, pad=0):
    return pad_sequence([torch.as_tensor(row[key]) for row in rows], True, pad, "left")


def right(rows, key, pad=0):
    return pad_sequence([torch.as_tensor(row[key]) for row in rows], True, pad)


def lengths_mask(rows, key, side):
    return side([{key: [1] * len(row[key])} for row in rows], key)


def like_trl(rows, pad_token_id):
    return {
        "prompt_ids": left(rows, "prompt_ids", pad_token_id),
        "prompt_mask": lengths_mask(rows, "prompt_ids", left),
        "completion_ids": right(rows, "completion_ids", pad_token_id),
        "completion_mask": lengths_mask(rows, "completion_ids", right),
        "old_per_token_logps": right(rows, "old_per_token_logps"),
        "advantages": torch.tensor([row["advantage"] for row in rows]),
    }


def like_verl(rows, pad_token_id):
    batch = like_trl(rows, pad_token_id)
    return {
        "input_ids": torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1),
        "attention_mask": torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1),
        "responses": batch["completion_ids"],
        "response_mask": batch["completion_mask"],
        "ref_log_prob": right(rows, "ref_log_prob"),
        "advantages": batch["advantages"][:, None] * batch["completion_mask"],
    }


def flat(rows):
    batches = [reference.collate_rollouts([row]) for row in rows]
    keys = ("input_ids", "completion_mask", "position_ids", "old_log_probs")
    return {key: np.hstack([batch[key] for batch in batches]) for key in keys}


def check(collate, **settings):
    return seqcheck.check(
        collate, kind="rollout", settings=settings, max_examples=40, isolate=False
    )


@pytest.mark.parametrize("collate", [like_trl, like_verl, flat, reference.collate_rollouts])
def test_a_right_collator_passes(collate):
    report = check(collate)
    assert report.exit_code == 0 and not rules(report, "warned")
    assert rules(report, "passed") >= {"rollout-intact", "supervision-exact", "fields-aligned"}


def test_the_reference_masks_truncated_completions_when_asked():
    assert check(reference.collate_rollouts, mask_truncated=True).exit_code == 0


CHANGES = {
    "mask by pad id": (
        "rollout-intact",
        lambda b, rows, pad: {"completion_mask": b["completion_ids"] != pad},
    ),
    "prompts on the right": (
        "rollout-intact",
        lambda b, rows, pad: {"prompt_ids": right(rows, "prompt_ids", pad)},
    ),
    "values on the left": (
        "fields-aligned",
        lambda b, rows, pad: {"old_per_token_logps": left(rows, "old_log_probs")},
    ),
    "values too short": (
        "fields-aligned",
        lambda b, rows, pad: {"old_per_token_logps": b["old_per_token_logps"][:, 1:]},
    ),
    "advantages sorted": (
        "advantage-own",
        lambda b, rows, pad: {"advantages": b["advantages"].sort().values},
    ),
    "mask one off": (
        "supervision-exact",
        lambda b, rows, pad: {"loss_mask": b["completion_mask"].roll(1, 1)},
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_wrong_collator_fails(name):
    rule, change = CHANGES[name]

    def collate(rows, pad_token_id):
        batch = like_trl(rows, pad_token_id)
        return batch | change(batch, rows, pad_token_id)

    assert rules(check(collate), "failed") == {rule}


def test_the_policy_of_a_target_is_obeyed():
    def shifted(rows):
        batch = reference.collate_rollouts(rows)
        mask = np.roll(batch["completion_mask"], -1, axis=1)
        return {key: batch[key] for key in ("input_ids", "attention_mask")} | {"loss_mask": mask}

    assert check(shifted).exit_code == 1
    policy = seqcheck.Policy(labels_shifted=True)
    assert check(seqcheck.Target(shifted, policy=policy)).exit_code == 0


def test_tool_output_that_is_not_masked():
    assert rules(check(like_trl, tool_output=True), "failed") == {"supervision-exact"}


def test_a_collator_behind_a_plain_decorator_is_not_taken_for_a_factory():
    assert check(lambda *args, **kwargs: flat(*args, **kwargs)).exit_code == 0


def test_a_key_that_rows_lack_is_named():
    with pytest.raises(seqcheck.CannotCheck, match="Its rows have prompt_ids"):
        check(lambda rows: rows[0]["trajectory"])


LOOP = """
import json, sys, torch, transformers
from seqcheck_reward import reward

folder, data, fault = sys.argv[1:]
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
words = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
prompts = [json.loads(line)["prompt"] for line in open(data)][:3]
prompts = [prompt for prompt in prompts for _ in range(4)]
given = words(prompts, padding=True, return_tensors="pt")
ids = model.generate(**given, do_sample=True, max_new_tokens=6, top_k=0)
new = ids[:, given.input_ids.shape[1]:]
mask = ((new == 1).cumsum(1) - (new == 1).long() == 0).long()
rewards = torch.tensor(reward(prompts, words.batch_decode(new, skip_special_tokens=True)))
groups = rewards.view(4, 3).T if fault == "groups" else rewards.view(3, 4)
advantages = (groups - groups.mean(1, keepdim=True)).reshape(-1, 1)
logits = model(ids, attention_mask=torch.cat([given.attention_mask, mask], 1)).logits
logps = logits[:, -new.shape[1] - 1:-1].log_softmax(-1).gather(-1, new[..., None])[..., 0]
mask = torch.ones_like(mask) if fault == "padding" else mask
(-(advantages * logps * mask).sum() / mask.sum()).backward()
optimizer.step()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "failed"),
    [("none", set()), ("groups", {"advantage-own"}), ("padding", {"supervision-exact"})],
)
def test_a_plain_rl_loop(tmp_path, fault, failed):
    (tmp_path / "loop.py").write_text(LOOP)
    command = [sys.executable, tmp_path / "loop.py", "{model}", "{data}", fault]
    report = run(command, settings={"format": "prompt"}, max_examples=2)
    assert rules(report, "failed") - {"documents-isolated"} == failed
    assert failed or {"advantage-own", "gradient-matches"} <= rules(report, "passed")


@pytest.mark.long
@pytest.mark.parametrize(("loss", "failed"), [("any", set()), ("token_mean", {"gradient-matches"})])
def test_trl_grpo_as_a_command(loss, failed):
    words = (
        "grpo --model_name_or_path {model} --dataset_name {data_folder} --output_dir {output} "
        "--use_cpu --bf16 false --num_generations 4 --max_completion_length 5 --max_steps 2 "
        "--report_to none --reward_funcs {reward} --loss_type grpo --mask_truncated_completions"
    )
    command = [Path(sys.executable).with_name("trl"), *words.split()]
    report = run(
        command, settings={"format": "conversational_prompt", "loss": loss}, max_examples=2
    )
    assert rules(report, "failed") == failed and "advantage-own" in rules(report, "passed")
