"""A real Megatron model: the usual step passes, and wrong ones are caught by what they train."""

from dataclasses import replace

import pytest
from verdicts import ROOT, assert_clean, finding, rules

import seqcheck
from seqcheck import Case, Example, Layout
from seqcheck.search.session import Session
from seqcheck.search.trials import Trials
from seqcheck.targets.driver import Job

pytestmark = pytest.mark.long
PINS = ("megatron-core==0.21.0",)
ROWS = tuple(Example(prompt=p, completion=c) for p, c in [(1, 2), (2, 4), (0, 3), (3, 1), (1, 6)])
SFT = {"mode": "sft", "micro_batches": 2}
MODEL_RULES = {"gradient-matches", "documents-isolated"}
FIRST_LINE = "    batch = {key"


@pytest.fixture(scope="module")
def session():
    with Session() as shared:
        yield shared


def judged(session, layout, *option_sets, **settings):
    """For each set of options, the first violation of each rule, and the rules that applied."""
    job = Job(target="megatron.train", layout=Layout.parse(layout), settings=settings)
    with session.runner(replace(job, pins=PINS)) as ranks:
        trials = Trials(ranks)
        for options in option_sets:
            case = Case(examples=ROWS, layout=job.layout, options=options | settings)
            verdicts = trials.of(ranks.spec.normalise(case)).verdicts
            yield {rule: found[0] for rule, found in verdicts.items() if found}, set(verdicts)


@pytest.mark.parametrize("layout", ["tp=2", "tp=3", "pp=3", "cp=2", "dp=2", "tp=2,pp=2,cp=2"])
def test_every_layout_gives_the_gradient_of_each_document_alone(session, layout):
    virtual = {"virtual_stages": 2} if "pp" in layout else {}
    option_sets = [
        {"micro_batch_size": 2, "eod_mask_loss": True},
        SFT | {"sequence_parallel": True, "mtp": "middle" if layout == "pp=3" else "last"},
        SFT | virtual | {"model": "mamba"},
        SFT | {"cp_cut": "get_batches_on_this_cp_rank", "sequence_parallel": True},
        {"micro_batches": 3, "one_micro_batch": True},
    ]
    *plain, (split, compared) = judged(session, layout, *option_sets)
    assert all(found == {} and applied >= MODEL_RULES for found, applied in plain)
    assert split == {} and "split-irrelevant" in compared


def own_step(folder, *edits):
    text = (ROOT / "examples/forward_step.py").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "step.py").write_text(text)
    return f"{folder}/step.py:forward_step"


def test_a_middle_stage_that_loses_its_boundaries_leaks(session, tmp_path):
    ends = " and (model.module.pre_process or model.module.post_process):"
    step = own_step(tmp_path, (" in batch:", f" in batch{ends}"))
    (plain, _), (packed, _) = judged(session, "pp=3", {}, SFT, forward_step=step)
    assert plain == {} and packed.keys() == {"documents-isolated"}
    message = packed["documents-isolated"].message
    assert "the logits of example b" in message and "rank 1, in pipeline stage 1" in message


def test_an_mtp_stage_that_lacks_its_labels_trains_on_other_targets(session, tmp_path):
    own_loss = 'model.module.compute_language_model_loss(batch["labels"], losses.transpose(0, 1))'
    edits = (('"labels": batch["labels"], ', ""), ("(losses * mask)", f"({own_loss} * mask)"))
    step = own_step(tmp_path, *edits)
    (plain, _), (mtp, _) = judged(session, "pp=2", SFT, SFT | {"mtp": "last"}, forward_step=step)
    assert plain == {} and mtp.keys() == {"gradient-matches"}
    assert "in pipeline stage" in mtp["gradient-matches"].message


def test_a_mean_of_means_depends_on_the_split_and_names_its_examples(session, tmp_path):
    mean = (
        "((losses * mask).sum(), mask.sum().int()",
        "((losses * mask).sum() / mask.sum(), mask.any().int()",
    )
    options = SFT | {"one_micro_batch": True, "mode": "pretraining", "eod_mask_loss": True}
    options |= {"seq_length": 8, "micro_batches": 3}
    ((found, _),) = judged(session, "dp=1", options, forward_step=own_step(tmp_path, mean))
    assert found.keys() == {"gradient-matches", "split-irrelevant"}
    assert "Misweighted: example" in found["gradient-matches"].message


def test_the_rng_tracker_is_real_and_has_been_seeded(session, tmp_path):
    """The passing layouts above fork it in every attention layer."""
    forgets = (
        "    __import__('megatron.core').core.tensor_parallel.get_cuda_rng_tracker().reset()\n"
    )
    step = own_step(tmp_path, (FIRST_LINE, forgets + FIRST_LINE))
    ((found, _),) = judged(session, "dp=1", {}, forward_step=step)
    assert "model-parallel-rng is not added" in found["no-crash"].message


def test_the_device_is_read_off_the_weights(session):
    with session.runner(Job(target="megatron.train", pins=PINS)) as ranks:
        (seen,) = ranks.run(Case(examples=ROWS))
        assert seen.steps and seen.on_gpu and ranks.device == "cpu"  # Its GPU is pretended.


def check(layout, max_examples, **settings):
    options = {"pins": PINS, "layouts": [layout], "max_examples": max_examples}
    return seqcheck.check("megatron.train", settings=settings, **options)


def test_the_examples_take_the_place_of_the_glue():
    step = {"forward_step": f"{ROOT}/examples/forward_step.py:forward_step", "micro_batch_size": 1}
    batch = {"get_batch": f"{ROOT}/examples/get_batch.py:target", "calculate_per_token_loss": True}
    for report in (check("pp=3", 8, **step), check("tp=2,cp=2", 8, **batch)):
        assert_clean(report)
        assert rules(report, "passed") >= MODEL_RULES


def test_the_search_finds_that_cp_changes_a_gradient_that_is_not_per_token():
    report = check("cp=2", 20)
    assert rules(report, "failed") == {"gradient-matches"}
    assert all(result.trigger["calculate_per_token_loss"] is False for result in report.failures)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"forward_step": "step"}, "as file.py:name"),
        ({"forward_step": "json:dumps"}, "takes .data_iterator, model."),
        ({"get_batch": "shutil:copyfile"}, "needs a value for 'dst'"),
        ({"get_batch": "json:dumps", "bridge": True}, "only one of"),
        ({"bridge": True}, "--with megatron-bridge"),
        ({"seq_length": 6}, "seq_length that 4 divides"),
    ],
)
def test_bad_settings_are_refused(settings, says):
    with pytest.raises(seqcheck.CannotCheck, match=says):
        check("cp=2", 1, **settings)


def test_a_large_layout_is_shrunk_on_fewer_ranks_and_confirmed():
    options = {"pins": PINS, "layouts": ["tp=4,cp=4"], "max_examples": 2}
    report = seqcheck.check("megatron.batch", settings={"loader_gives_int32": "tokens"}, **options)
    witness = finding(report, "collectives-match").witness
    assert witness.layout == Layout(tp=4, cp=4) and witness.size == 1
