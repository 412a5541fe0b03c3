"""The guard, in real trainers and in a plain loop."""

import copy
import pickle
import random
import warnings

import datasets
import numpy as np
import pytest
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from verdicts import rules

import seqcheck
from seqcheck.tiny.models import tiny_model, tiny_tokenizer
from seqcheck.trace.vocabulary import word

TEXTS = [" ".join(word(20 + (row * n) % 9) for n in range(2 + row % 5)) for row in range(12)]


def arguments(folder, **more):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | more


def sft(folder, **more):
    model = tiny_model()
    model.model.layers[0].self_attn.attention_dropout = 0.2  # so that a stolen random number shows
    return SFTTrainer(
        model,
        SFTConfig(**arguments(folder, **more)),
        train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
        processing_class=tiny_tokenizer(pad_token_id=1),
    )


def dpo(folder):
    pairs = {"prompt": TEXTS, "chosen": [f" {t}" for t in TEXTS], "rejected": [" t30;"] * 12}
    return DPOTrainer(
        tiny_model(),
        tiny_model(),
        DPOConfig(**arguments(folder, max_length=8)),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tiny_tokenizer(),
    )


def alarms(caught):
    return [str(w.message) for w in caught if str(w.message).startswith("seqcheck")]


@pytest.mark.parametrize(
    "build",
    [sft, lambda f: sft(f, packing=True, max_length=10, pad_to_multiple_of=4), dpo],
    ids=["padded", "packed", "dpo"],
)
def test_training_is_bit_identical_and_raises_no_alarm(build, tmp_path, recwarn):
    def train(with_guard):
        trainer = build(tmp_path)
        guard = with_guard and seqcheck.guard(trainer, every=1)
        trainer.train()
        draws = (torch.rand(1).item(), np.random.rand(), random.random())
        return trainer, draws, guard

    (plain, draws, _), (guarded, same_draws, guard) = train(False), train(True)
    assert draws == same_draws and alarms(recwarn) == []
    before, after = tiny_model().state_dict(), guarded.model.state_dict()
    assert all(torch.equal(value, after[key]) for key, value in plain.model.state_dict().items())
    assert not torch.equal(before["lm_head.weight"], after["lm_head.weight"])
    assert {result.status for result in guard.report.results} == {"passed"}
    assert max(result.cases for result in guard.report.results) == guarded.state.global_step


def test_the_cache_undoes_packing_in_a_trainer_and_is_warned_of_once(tmp_path, recwarn):
    trainer = transformers.Trainer(
        tiny_model(),
        transformers.TrainingArguments(**arguments(tmp_path, use_cache=True)),
        transformers.DataCollatorWithFlattening(),
        [{"input_ids": [20, 21, 22], "labels": [20, 21, 22]}] * 8,
    )
    guarded = seqcheck.guard(trainer, pad_token_id=0)
    trainer.train()
    (alarm,) = alarms(recwarn)
    assert "documents-isolated" in alarm and "use_cache=False" in alarm
    assert [(r.rule, r.cases) for r in guarded.report.failures] == [("documents-isolated", 4)]


def test_a_trainer_compiles_a_full_graph_and_its_model_is_saved_without_the_guard(
    tmp_path, recwarn, monkeypatch
):
    torch.compiler.reset()
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "True")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # The arguments set it. This undoes that.
    row = {"input_ids": [20, 21, 22], "attention_mask": [1, 1, 1], "labels": [20, 21, 22]}
    config = transformers.TrainingArguments(**arguments(tmp_path, torch_compile_backend="eager"))
    trainer = transformers.Trainer(tiny_model(), config, train_dataset=[row] * 8)
    assert trainer.accelerator.state.dynamo_plugin.fullgraph
    guarded = seqcheck.guard(trainer)
    trainer.train()
    assert alarms(recwarn) == [] and "shift-exactly-once" in rules(guarded.report, "passed")
    assert b"seqcheck" not in pickle.dumps(trainer.model)


GUARDED = """
import seqcheck, trl

class Guarded(trl.SFTTrainer):
    def train(self):
        watching = seqcheck.guard(self, every=1, on_failure="raise")
        super().train()
        assert watching.report.exit_code == 0 and len(watching.report.results) >= 3
"""


@pytest.mark.long
@pytest.mark.parametrize("layout", ["sp=2", "cp=2"])
def test_on_real_shards_it_raises_no_alarm_and_changes_no_gradient(tmp_path, layout):
    (tmp_path / "mine.py").write_text(GUARDED)
    settings = {"packing": False, "padding_free": False, "format": "prompt_completion"}
    settings |= {"num_train_epochs": 1, "gradient_accumulation_steps": 1, "max_length": 12}
    target = f"{tmp_path}/mine.py:Guarded"
    report = seqcheck.check(target, layouts=[layout], settings=settings, max_examples=4)
    report.raise_for_failures()
    assert rules(report, "passed") >= {"gradient-matches", "shards-reassemble"}


CROSSING = {
    "labels": torch.tensor([[20, 21, 22, 23]]),
    "position_ids": torch.tensor([[0, 1, 0, 1]]),
}


def test_a_plain_loop_is_checked_at_first_and_then_now_and_again():
    model = tiny_model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with seqcheck.guard(model, first=2, every=5, pad_token_id=0) as guarded:
            for _ in range(11):
                model(CROSSING["labels"], **CROSSING)
                with torch.no_grad():
                    model(CROSSING["labels"], **CROSSING)
            copy.deepcopy(model)
        for _ in range(5):
            model(CROSSING["labels"], **CROSSING)
    assert len(alarms(caught)) == 1
    assert [(r.rule, r.cases) for r in guarded.report.failures] == [("no-cross-document-target", 4)]


def test_it_can_raise():
    model = tiny_model()
    with (
        seqcheck.guard(model, on_failure="raise"),
        pytest.raises(AssertionError, match="row 0, column 2 starts a document"),
    ):
        model(CROSSING["labels"], **CROSSING)


def test_what_it_cannot_read_does_not_stop_the_job():
    model = torch.nn.Linear(2, 2)
    guarded = seqcheck.guard(model, on_failure="raise")
    with pytest.warns(UserWarning, match="cannot read the model's arguments"):
        assert model(torch.ones(2)).shape == (2,)
    assert guarded.report.exit_code == 2


@pytest.mark.parametrize("distributed", [False, True])
def test_a_loader_that_is_sharded_twice(distributed, recwarn):
    def loader(rank):
        sampler = DistributedSampler(range(16), 2, rank) if distributed else None
        plain = DataLoader(range(16), batch_size=2, sampler=sampler)
        return prepare_data_loader(plain, num_processes=2, process_index=rank)

    seen = {index for rank in (0, 1) for batch in loader(rank).batch_sampler for index in batch}
    report = seqcheck.guard(tiny_model(), loader=loader(0)).report
    assert len(seen) == (8 if distributed else 16)
    assert rules(report, "failed") == ({"dp-partition"} if distributed else set())


@pytest.mark.parametrize(
    ("given", "options", "says"),
    [("model", {}, "not a str"), (torch.nn.Identity(), {"on_failure": "rase"}, "mean 'raise'")],
)
def test_bad_arguments_are_refused(given, options, says):
    with pytest.raises(seqcheck.CannotCheck, match=says):
        seqcheck.guard(given, **options)
