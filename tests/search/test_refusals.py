"""A crash never passes for a refusal, and a built-in target's refusals are the ones it expects."""

from dataclasses import replace

import pytest
import transformers
import trl

import seqcheck
from seqcheck import Case, Example, Report
from seqcheck.core import known_findings
from seqcheck.core.errors import SetupFailed
from seqcheck.processes.local import Local
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.search import demands, replay
from seqcheck.search.searching import Request, search_results
from seqcheck.search.trials import REFUSAL, Trials
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job
from seqcheck.targets.trl.dpo import Dpo
from seqcheck.targets.trl.preferences import NOT_PRECOMPUTED
from seqcheck.trace.run import Run

PRECOMPUTED = {"precompute_ref_log_probs": True}
COLLATORS = Job(target="transformers.collators")
ROWS = (Example(prompt=2, completion=2), Example(prompt=1, completion=3))


class StopsOnLongRows(trl.DPOTrainer):
    def compute_ref_log_probs(self, model, inputs):
        if inputs["input_ids"].shape[1] > 1000:
            raise ValueError("The row is too long.")
        return super().compute_ref_log_probs(model, inputs)


def long_pair(length, **options):
    pair = Example(prompt=1, completion=length, rejected=1)
    options |= PRECOMPUTED | {"max_length": length + 16}
    return Case(kind="preference", examples=(pair,), options=options)


@pytest.mark.long
def test_a_crash_on_long_rows_fails_though_reference_log_probs_are_precomputed():
    report = seqcheck.check(StopsOnLongRows, settings=PRECOMPUTED, max_examples=1)
    (failure,) = (result for result in report.results if result.status == "failed")
    assert report.exit_code == 1
    assert failure.rule == "no-crash" and "The row is too long" in failure.message


@pytest.mark.parametrize(("length", "precomputes"), [(1000, True), (4000, False)])
def test_the_model_is_given_no_id_past_its_vocabulary(length, precomputes):
    driver, case = Dpo(Job(target="trl.dpo")), long_pair(length, ref_model=False)
    seen = driver.observe(case)
    verdicts = judge(Run(case, [seen]), all_rules())
    assert "tokens-conserved" in verdicts and not any(verdicts.values())
    assert ("ref_chosen_logps" in seen.collated[0].keys) == precomputes
    assert NOT_PRECOMPUTED in driver.spec.stand_ins


@pytest.mark.parametrize("dispatches", [False, True])
def test_an_error_on_the_last_precomputed_batch_is_a_crash(dispatches):
    case = long_pair(1001, dispatch_batches=dispatches)
    crash = Dpo(Job(target="mine"), StopsOnLongRows).observe(case).crash
    assert "The row is too long" in crash.message and not crash.refusal


@pytest.mark.parametrize(
    "options",
    [
        {"train_sampling_strategy": "group_by_length"},
        {"do_eval": True, "streaming": True, "only_eval_streams": True},
    ],
)
def test_options_may_still_be_refused_after_rows_were_precomputed(options):
    assert Dpo(Job(target="trl.dpo")).observe(long_pair(2, **options)).crash.refusal


def test_a_rollout_with_ids_past_the_vocabulary_is_not_run():
    case = Case(kind="rollout", examples=ROWS, options={"pad_token_id": 1000})
    with pytest.raises(SetupFailed, match="has only 768 ids"):
        catalogue.load(Job(target="trl.grpo")).observe(case)


def test_the_plan_says_where_only_a_crash_is_judged():
    driver = catalogue.load(Job(target="trl.kto"))
    case = Case(kind="unpaired", examples=ROWS, options={"paired": True})
    assert driver.plan(case)[0].judges == "crashes"
    trial = Trials(Local(driver, 60), rules=all_rules()).of(case)
    assert trial.verdicts == {"no-crash": []} and not trial.real


@pytest.fixture
def rejects_seq_idx(monkeypatch):
    """A release that wrongly rejects a valid option."""
    real = transformers.DataCollatorWithFlattening.__call__

    def collate(self, rows):
        if self.return_seq_idx:
            raise NotImplementedError("seq_idx is not supported.")
        return real(self, rows)

    monkeypatch.setattr(transformers.DataCollatorWithFlattening, "__call__", collate)


def searched(job=COLLATORS, known=()):
    request = Request(max_examples=30, known=known)
    runner = Local(catalogue.load(job), 60)
    results = search_results(runner, job, request, lambda *_: None, lambda: None)
    return Report(results=tuple(results))


def refusals(report):
    return {r.status: r for r in report.results if "seq_idx is not supported" in r.message}


def test_an_undeclared_refusal_warns_and_fails_only_a_strict_run(rejects_seq_idx):
    results = refusals(searched())
    assert results.keys() == {"skipped", "warned"}
    warned = results["warned"]
    assert warned.trigger == {"collator": "flattening", "return_seq_idx": True}
    assert "takes to be valid" in warned.message and warned.rule == "no-crash"
    assert demands.strictly(warned).status == "failed"


def test_an_undeclared_refusal_is_replayed_and_accepted(rejects_seq_idx, tmp_path, monkeypatch):
    warned = refusals(searched())["warned"]

    def replayed():
        runner = Local(catalogue.load(COLLATORS), 60)
        trials = Trials(runner, rules=all_rules())
        return replay._again(trials, replace(warned, status="passed"), warned).status

    known_findings.accept(tmp_path / "known.json", [warned], "It is right to.")
    known = known_findings.load(tmp_path / "known.json")
    assert replayed() == "warned"
    assert refusals(searched(known=known))["warned"].known
    monkeypatch.undo()
    assert replayed() == "passed"
    assert any(result.stale for result in searched(known=known).results)


def test_a_target_that_wrongly_refuses_everything_was_not_checked(rejects_seq_idx):
    settings = {"collator": "flattening", "return_seq_idx": True}
    assert searched(replace(COLLATORS, settings=settings)).exit_code == 2


def refusal_of(driver, **options):
    trials = Trials(Local(driver, 60), rules=all_rules())
    (refusal,) = trials.of(Case(examples=ROWS, options=options)).violations(REFUSAL)
    return refusal.cause


def test_a_refusal_is_expected_only_with_its_own_options(monkeypatch):
    built_in = catalogue.load(Job(target="trl.sft"))
    assert refusal_of(built_in, dataset_storage="transform") == "ValueError in _prepare_dataset"

    def prepare(*_):
        raise ValueError("SFTTrainer cannot prepare a dataset that uses with_transform.")

    monkeypatch.setattr(trl.SFTTrainer, "_prepare_dataset", prepare)
    assert refusal_of(built_in) == "unexpected refusal, ValueError in prepare"
    users = catalogue.user_driver(trl.SFTTrainer, Job(target="mine"))
    assert refusal_of(users) == "ValueError in prepare"
