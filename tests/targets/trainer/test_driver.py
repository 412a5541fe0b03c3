"""Real trainers: under torchrun, on old releases, and with a loss that is planted wrong."""

import json
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import transformers
import trl
from drawing import drawn
from torch.utils.data import SubsetRandomSampler
from verdicts import ROOT, assert_clean, finding, rules

import seqcheck
from seqcheck import Case, Example, Layout
from seqcheck.core.errors import SetupFailed
from seqcheck.core.observation import Observation
from seqcheck.core.step import Isolation, Step
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import RULES, all_rules, rules_for
from seqcheck.search.session import Session
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.targets.trainer.driver import PADDED_FOR_CUT, STEP_SKIPPED
from seqcheck.targets.transformers.trainer import (
    FIRST_LABELS_MASKED,
    POSITIONS_AND_PADDING,
    Trainer,
)
from seqcheck.trace.run import Comparison, Run

TRL_TRAINERS = ("sft", "dpo", "kto", "reward")
SPLIT = "one_micro_batch"
UNEVEN = (Example(completion=2), Example(completion=6), Example(completion=4))


def broken(case, observations):
    verdicts = judge(Run(case, observations), all_rules())
    return {rule: found[0] for rule, found in verdicts.items() if found}, set(verdicts)


def on_the_trainer(**options):
    case = Case(examples=UNEVEN, options=options)
    return broken(case, [load(Job(target="transformers.trainer")).observe(case)])


@pytest.mark.parametrize("collator", ["seq2seq", "flattening"])
def test_a_short_last_window_matches_each_example_alone(collator):
    found, applied = on_the_trainer(
        collator=collator, per_device_train_batch_size=1, gradient_accumulation_steps=2
    )
    assert found == {} and applied >= {"documents-isolated", "gradient-matches"}


def test_a_mean_of_means_names_the_misweighted_examples(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_get_num_items_in_batch", lambda *_: None)
    found, _ = on_the_trainer(per_device_train_batch_size=1, gradient_accumulation_steps=3)
    names, weights, _ = found["gradient-matches"].table
    # Of 9 targets, an example with n should weigh n/9, and is given 1/3.
    assert dict(zip(names.cells, weights.cells, strict=True)) == {
        "a": "3.000",
        "b": "0.600",
        "c": "1.000",
    }
    assert found.keys() == {"gradient-matches"}


def test_a_leak_names_the_document_that_sees_another():
    found, _ = on_the_trainer(collator="flattening", all_ones_mask=True)
    assert found.keys() == {"documents-isolated"}
    assert "the logits of example" in found["documents-isolated"].message


def test_a_leaking_example_that_is_repeated_is_named_once():
    step = Step(attention=Isolation(errors=tuple((name, np.ones(2)) for name in "aab")))
    found, _ = broken(Case(examples=UNEVEN), [Observation(steps=[step])])
    assert found["documents-isolated"].message.endswith("it has alone. So do those of b.")


@pytest.fixture(scope="module")
def session():
    with Session() as shared:
        yield shared


def on_ranks(session, target, layout, launcher="fork", examples=UNEVEN * 2, **settings):
    job = Job(target=target, layout=Layout.parse(layout), settings=settings)
    with session.runner(replace(job, launcher=launcher)) as ranks:
        case = ranks.spec.normalise(Case(examples=examples, layout=job.layout, options=settings))
        verdicts = judge(Run(case, ranks.run(case)), rules_for(ranks.spec))
    return {rule: found[0] for rule, found in verdicts.items() if found}, set(verdicts)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("dp=2", {}),
        ("dp=2", {"engine": "fsdp2", "packing": True, "max_length": 8}),
        ("dp=2", {"engine": "fsdp1", "gradient_accumulation_steps": 2}),
        ("dp=2", {"engine": "zero2"}),
        ("dp=2", {"engine": "zero3", "offload": "both", "gradient_accumulation_steps": 2}),
        ("tp=2", {"padding_free": True}),
        ("cp=2", {}),
        ("cp=2", {"bf16": True}),
        ("sp=2", {"per_device_train_batch_size": 2}),
        ("sp=2", {"model_type": "qwen3"}),
    ],
    ids=str,
)
def test_sft_under_torchrun_matches_one_process(session, layout, settings):
    found, applied = on_ranks(session, "trl.sft", layout, "torchrun", **settings)
    assert found == {} and "gradient-matches" in applied
    assert ("shards-reassemble" in applied) == (layout != "dp=2")


@pytest.mark.parametrize("engine", ["fsdp2", "zero3"])
def test_sharded_dpo_matches_one_process(session, engine):
    pairs = tuple(Example(prompt=2, completion=n, rejected=4 - n) for n in (1, 2, 3, 1))
    job = Job(target="trl.dpo", layout=Layout(dp=2), settings={"engine": engine})
    with session.runner(replace(job, launcher="torchrun")) as ranks:
        case = Case(kind="preference", examples=pairs, layout=job.layout, options=job.settings)
        case = ranks.spec.normalise(case)
        found, applied = broken(case, ranks.run(case))
    assert found == {} and "gradient-matches" in applied


def test_a_users_deepspeed_config_is_in_force(session, tmp_path):
    file = tmp_path / "ds.json"
    zero = {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "/absent"}}
    config = {"zero_optimization": zero, "optimizer": {"type": "Adam"}, "gradient_clipping": "auto"}
    file.write_text(json.dumps(config))
    job = Job(target="trl.sft", layout=Layout(dp=2), settings={"deepspeed_config": str(file)})
    with session.runner(replace(job, launcher="torchrun")) as ranks:
        said = " ".join(ranks.spec.stand_ins)
    assert "these keys are not used: optimizer" in said and "NVMe goes to the CPU" in said
    found, applied = on_ranks(session, "trl.sft", "dp=2", "torchrun", **job.settings)
    assert found == {} and "gradient-matches" in applied

    file.write_text(json.dumps(config | {"communication_data_type": "fp7"}))
    found, _ = on_ranks(session, "trl.sft", "dp=2", "torchrun", **job.settings)
    assert "communication_data_type" in found["no-crash"].message


@pytest.mark.long
@pytest.mark.parametrize(("layout", "engine"), [("dp=2", "zero3"), ("cp=2", "fsdp2")])
def test_reused_ranks_train_a_case_as_they_did_at_first(session, layout, engine):
    job = Job(target="trl.sft", layout=Layout.parse(layout), settings={"engine": engine})
    with session.runner(replace(job, launcher="torchrun")) as ranks:
        plain = Case(examples=UNEVEN, layout=job.layout, options=job.settings)
        other = plain.with_options({"gradient_accumulation_steps": 2, "max_length": 4})
        first, _, again = (ranks.run(ranks.spec.normalise(c)) for c in (plain, other, plain))
    assert first[0].steps and not first[0].crash
    assert [repr(seen.steps) for seen in again] == [repr(seen.steps) for seen in first]


@pytest.mark.parametrize(
    ("target", "layout", "rule"),
    [
        ("accelerate.loader", "dp=2", "resume-is-suffix"),
        ("accelerate.parallel", "cp=2", "layout-matches-metadata"),
        ("accelerate.parallel", "sp=2", "dp-partition"),
        ("deepspeed.ulysses", "sp=2", "gradient-matches"),
    ],
)
def test_the_loaders_pass_with_their_defaults(session, target, layout, rule):
    found, applied = on_ranks(session, target, layout)
    assert found == {} and rule in applied


def test_padding_a_flat_batch_for_a_cut_raises_no_alarm_when_the_pad_is_eos(session):
    lone = (Example(completion=1), Example(completion=2))
    settings = {"collator": "flattening", "pad_token_id": "eos"}
    found, applied = on_ranks(session, "transformers.trainer", "cp=2", examples=lone, **settings)
    assert found == {} and "documents-isolated" in applied


def test_a_leak_is_told_from_rounding_in_bf16():
    assert on_the_trainer(collator="flattening", bf16=True)[0] == {}
    found, _ = on_the_trainer(collator="flattening", all_ones_mask=True, bf16=True)
    assert found.keys() == {"documents-isolated"}


def test_a_users_own_trainer_is_judged_down_to_its_gradient():
    class Halving(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / 2

    report = seqcheck.check(Halving, settings={"collator": "seq2seq"}, max_examples=1)
    assert finding(report, "gradient-matches").table[1].cells == ("0.500",)


@pytest.mark.parametrize(("target", "name"), [("trl.kto", "KTO"), ("trl.reward", "Reward")])
def test_a_loss_that_seqcheck_does_not_know_is_compared_with_itself(monkeypatch, target, name):
    job = Job(target=target)
    driver, trainer = load(job), getattr(trl, f"{name}Trainer")
    cases = drawn(driver.spec, Case(examples=()), {}, 8, seed=0)
    case = next(c for c in cases if c.options.keys() == {SPLIT, "gradient_accumulation_steps"})

    def verdict():
        runs = (Run(each, [driver.observe(each)]) for each in (case.without(SPLIT), case))
        return judge([Comparison(*runs)], [RULES["split-irrelevant"]])["split-irrelevant"]

    assert verdict() == []
    real = trainer.compute_loss

    def summed(self, *args, **kwargs):
        return real(self, *args, **kwargs) * self.args.per_device_train_batch_size

    monkeypatch.setattr(trainer, "compute_loss", summed)
    (violation,) = verdict()
    assert "with one batch is 2 times that with 2 micro-batches" in violation.message


@pytest.mark.long
def test_a_million_tokens_go_through_the_collator_and_the_adapter_at_sp_8(session):
    session.deadline = 900
    examples = (Example(completion=1 << 20), *[Example(completion=8)] * 7)
    found, applied = on_ranks(
        session, "trl.sft", "sp=8", examples=examples, format="input_ids", max_length=1 << 20
    )
    assert found == {}
    assert applied >= {"shards-reassemble", "layout-matches-metadata", "tokens-conserved"}


@pytest.mark.long
def test_an_unguarded_read_fails_on_exactly_the_releases_that_lack_it(cli):
    done = cli("matrix", ROOT / "examples/trainer/gates.toml")
    assert done.exit_code == 0, done.output


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tp=2,pp=2", "tp=2,pp=2,cp=2"])
def test_megatron_reassembles_and_a_custom_loader_is_warned_of(layout):
    options = {"pins": ["megatron-core==0.21.0"], "layouts": [layout], "max_examples": 30}
    report = seqcheck.check("megatron.batch", **options)
    assert_clean(report, may_warn=rules(report, "warned"))
    assert all(
        any(name.startswith("loader_") for name in r.trigger)
        for r in report.results
        if r.is_finding and r.rule != "call-compatible"
    )
    assert "stage-fields" in rules(report, "passed")
    if "cp" in layout:
        assert "replicas-agree" in rules(report, "passed")
    else:  # Megatron broadcasts padded boundaries only under CP.
        assert finding(report, "replicas-agree").trigger["loader_gives_both_boundaries"]
    assert any("glue" in stand_in for stand_in in report.results[0].stand_ins)


@pytest.mark.long
def test_the_dpo_allocation_is_found_on_the_release_that_has_it():
    settings = {"format": "text", "gradient_accumulation_steps": 1, "pad_to_multiple_of": None}
    report = seqcheck.check("trl.dpo", pins=["trl==0.29.1"], settings=settings, max_examples=15)
    found = finding(report, "length-bounded")
    assert (found.versions["trl"], found.trigger) == ("0.29.1", {"max_length": 2})
    assert found.witness.examples == (Example(prompt=1, completion=1, rejected=1),)


def test_a_resumed_trainer_is_dealt_what_was_left():
    found, applied = on_the_trainer(resume_from_checkpoint=True, per_device_train_batch_size=1)
    assert found == {} and "resume-is-suffix" in applied


def test_a_trainer_that_resumes_a_batch_late_is_caught(monkeypatch):
    skip = transformers.trainer.skip_first_batches
    monkeypatch.setattr(
        transformers.trainer, "skip_first_batches", lambda loader, done: skip(loader, done + 1)
    )
    found, _ = on_the_trainer(resume_from_checkpoint=True, per_device_train_batch_size=1)
    assert found.keys() == {"resume-is-suffix"}
    assert "batch 1 of epoch 0" in found["resume-is-suffix"].message


def test_a_trainer_that_resumes_without_its_optimizer_is_caught(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_load_optimizer_and_scheduler", lambda *_: None)
    found, _ = on_the_trainer(resume_from_checkpoint=True, per_device_train_batch_size=1)
    assert [(rule, v.cause) for rule, v in found.items()] == [("resume-is-suffix", "weights")]


@pytest.mark.parametrize(
    "options",
    [
        {"dataloader_num_workers": 2, "streaming": True, "shards": 3},
        {"dataloader_drop_last": True, "train_sampling_strategy": "group_by_length"},
        {"max_steps": 3, "label_smoothing_factor": 0.25},
    ],
    ids=str,
)
def test_the_loaders_options_raise_no_alarm(options):
    found, applied = on_the_trainer(**options)
    assert found == {} and applied >= {"gradient-matches", "epoch-complete", "dp-partition"}


def test_a_trainer_that_stops_short_of_its_epoch_or_its_steps_is_caught(monkeypatch):
    real = transformers.Trainer.set_initial_training_values

    def one_step_less(*args):
        *others, max_steps = real(*args)
        return *others, max_steps - 1

    monkeypatch.setattr(transformers.Trainer, "set_initial_training_values", one_step_less)
    assert on_the_trainer()[0]["epoch-complete"].cause == "length"
    assert on_the_trainer(max_steps=3)[0]["epoch-complete"].cause == "max_steps"


def test_an_evaluation_loss_is_right_or_a_mean_of_means_or_wrong(monkeypatch):
    found, applied = on_the_trainer(do_eval=True, per_device_train_batch_size=3)
    assert found == {} and applied >= {"evaluation-counts-once", "order-follows-seed"}
    one_by_one = on_the_trainer(do_eval=True, per_device_train_batch_size=1)
    assert one_by_one[0]["evaluation-counts-once"].warning
    real = transformers.Trainer.prediction_step

    def doubled(*args, **kwargs):
        loss, *others = real(*args, **kwargs)
        return 2 * loss, *others

    monkeypatch.setattr(transformers.Trainer, "prediction_step", doubled)
    assert not on_the_trainer(do_eval=True)[0]["evaluation-counts-once"].warning


def test_an_evaluation_whose_order_follows_the_global_state_is_caught(monkeypatch):
    monkeypatch.setattr(
        transformers.Trainer, "_get_eval_sampler", lambda _, rows: SubsetRandomSampler(range(9))
    )
    case = Case(examples=UNEVEN * 3, options={"do_eval": True})
    found, _ = broken(case, [load(Job(target="transformers.trainer")).observe(case)])
    assert found["order-follows-seed"].cause == "not repeated"


@pytest.mark.parametrize(
    "target",
    ["transformers.trainer", "transformers.collators", *(f"trl.{n}" for n in TRL_TRAINERS)],
)
def test_every_field_of_the_installed_config_is_searched_or_excluded(target):
    spec = load(Job(target=target)).spec
    assert spec.unclassified == () and all(spec.excluded.values()) and spec.excluded


def test_a_new_field_is_named_and_can_be_set(monkeypatch):
    @dataclass
    class Arguments(transformers.TrainingArguments):
        skips_rows: bool = False

    class Skipping(transformers.Trainer):
        def get_train_dataloader(self):
            self.train_dataset = self.train_dataset.skip(self.args.skips_rows)
            return super().get_train_dataloader()

    monkeypatch.setattr(sys.modules["transformers"], "TrainingArguments", Arguments)
    driver = Trainer(Job(target="mine"), Skipping)
    assert driver.spec.unclassified == ("skips_rows",)
    case = Case(examples=UNEVEN, options=driver.spec.fix({"skips_rows": 1})[0])
    assert "dp-partition" in broken(case, [driver.observe(case)])[0]
    with pytest.raises(seqcheck.CannotCheck, match="not searched: it acts after the gradient"):
        driver.spec.fix({"learning_rate": 1})


@pytest.mark.long
def test_the_readme_shows_what_its_command_prints(cli):
    readme = (ROOT / "README.md").read_text()
    shown = readme[readme.index("$ seqcheck run ") + 2 :].split("```")[0]
    command, _, printed = shown.replace("\\\n", "").partition("\n")
    assert printed in cli(*command.split()[1:]).output


@pytest.mark.parametrize(
    ("layout", "settings", "named"),
    [
        ("dp=1", {}, set()),
        ("dp=1", {"first_label_live": False}, {FIRST_LABELS_MASKED}),
        ("cp=2", {}, {POSITIONS_AND_PADDING, PADDED_FOR_CUT}),
        ("cp=2", {"pad_to_multiple_of": 8}, {POSITIONS_AND_PADDING}),
        ("sp=2", {}, {POSITIONS_AND_PADDING, PADDED_FOR_CUT, STEP_SKIPPED}),
    ],
)
def test_what_seqcheck_adds_is_named_only_where_it_is_in_force(session, layout, settings, named):
    job = Job(target="transformers.trainer", layout=Layout.parse(layout), settings=settings)
    with session.runner(job) as runner:
        listed = set(runner.spec.stand_ins)
    ours = {FIRST_LABELS_MASKED, POSITIONS_AND_PADDING, PADDED_FOR_CUT, STEP_SKIPPED}
    assert listed & ours == named


def test_a_resumed_trainer_runs_its_own_training_step():
    class CannotStepAfterResuming(transformers.Trainer):
        def train(self, resume_from_checkpoint=None):
            self.resumed = resume_from_checkpoint is not None
            return super().train(resume_from_checkpoint)

        def training_step(self, *args, **kwargs):
            assert not self.resumed, "lost its state"
            return super().training_step(*args, **kwargs)

    driver = Trainer(Job(target="mine"), CannotStepAfterResuming)
    seen = driver.observe(Case(examples=UNEVEN, options={"resume_from_checkpoint": True}))
    assert "lost its state" in seen.crash.message and seen.steps


def test_trouble_in_setting_a_trainer_up_is_not_its_crash(monkeypatch, tmp_path):
    driver = load(Job(target="transformers.trainer"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(SetupFailed, match="could not set the trainer up"):
        driver.observe(Case(examples=UNEVEN))


@pytest.mark.parametrize(("error", "refusal"), [(ValueError, True), (KeyError, False)])
def test_a_trainer_may_refuse_its_options_as_it_is_built(error, refusal):
    def build(**_):
        raise error("not with these options")

    seen = Trainer(Job(target="mine"), build).observe(Case(examples=UNEVEN))
    assert seen.crash.refusal == refusal
