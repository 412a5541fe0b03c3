"""Real trainers: under torchrun, on old releases, and with a loss that is planted wrong."""

import pytest
import transformers
from verdicts import assert_clean, finding, rules

import seqcheck
from seqcheck import Case, Example, Layout
from seqcheck.checking.session import Session, Subject
from seqcheck.properties.judge import judge
from seqcheck.properties.rule import all_rules
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.trace.run import Run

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


@pytest.mark.parametrize(
    ("layout", "launcher"), [(Layout(sp=2), "torchrun"), (Layout(dp=2), "fork")], ids=str
)
def test_sft_on_two_ranks_matches_one_process(layout, launcher):
    job, case = Job(target="trl.sft", layout=layout), Case(examples=UNEVEN * 2, layout=layout)
    with Session() as session, session.runner(Subject(job.target), job, (), launcher) as ranks:
        found, applied = broken(case, ranks.run(case))
    assert found == {} and "gradient-matches" in applied
    assert ("shards-reassemble" in applied) == bool(ranks.spec.stand_ins) == (layout.sp > 1)


def test_megatron_reassembles_and_a_custom_loader_is_warned_of():
    options = {"pins": ["megatron-core==0.21.0"], "layouts": ["tp=2,pp=2,cp=2"], "max_examples": 12}
    report = seqcheck.check("megatron.batch", **options)
    assert_clean(report, may_warn=rules(report, "warned"))
    assert all(
        any(name.startswith("loader_") for name in r.trigger)
        for r in report.results
        if r.is_finding
    )
    assert rules(report, "passed") >= {"replicas-agree", "stage-fields"}
    assert any("glue" in stand_in for stand_in in report.results[0].stand_ins)


def test_the_dpo_allocation_is_found_on_the_release_that_has_it():
    settings = {"format": "text", "gradient_accumulation_steps": 1, "pad_to_multiple_of": None}
    report = seqcheck.check("trl.dpo", pins=["trl==0.29.1"], settings=settings, max_examples=5)
    found = finding(report, "length-bounded")
    assert (found.versions["trl"], found.trigger) == ("0.29.1", {"max_length": 2})
    assert found.witness.examples == (Example(prompt=1, completion=1, rejected=1),)
