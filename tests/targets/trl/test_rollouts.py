"""The rules on rollouts, on wrong twins of TRL's real trainers."""

import pytest
import torch
import trl
from trl.experimental.gkd import GKDTrainer
from verdicts import found_in

from seqcheck.core.case import Case, Example
from seqcheck.core.errors import BadSetting
from seqcheck.core.layout import Layout
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.search.session import Session
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.trace.run import Run

EXAMPLES = (Example(prompt=1, completion=2), Example(prompt=3, completion=1))


def findings(trainer, **options):
    options = {"per_device_train_batch_size": 4} | options
    return found_in(trainer, Case(examples=EXAMPLES, kind="rollout", options=options))


def changing(change, base=trl.GRPOTrainer):
    """A trainer whose generation batch is changed before it is split and trained on."""

    class Twin(base):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | change(batch)

    return Twin


def rolled(*keys, dims=0):
    return changing(lambda batch: {key: batch[key].roll(1, dims) for key in keys})


def without_end(batch):
    return {"completion_mask": batch["completion_mask"] * (batch["completion_ids"] != 1)}


class RewardsOthers(trl.GRPOTrainer):
    def _calculate_rewards(self, inputs, prompts, completions, *others):
        return super()._calculate_rewards(inputs[::-1], prompts, completions, *others)


class GroupsAcross(trl.GRPOTrainer):
    def _calculate_rewards(self, *given):
        return super()._calculate_rewards(*given)[[0, 2, 1, 3]]


class DividesByLength(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        self.loss_type = "grpo"
        return super()._compute_loss(model, inputs)


class DropsAPromptToken(trl.GRPOTrainer):
    def _tokenize_prompts(self, prompts):
        ids, *others = super()._tokenize_prompts(prompts)
        return [each[-2:] for each in ids], *others


class ScoresOneOff(trl.GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, ids, mask, kept, **_):
        scores = model(input_ids=ids, attention_mask=mask).logits[:, -kept - 1 : -1].log_softmax(-1)
        logps = scores.gather(-1, ids[:, -kept - 1 : -1, None])[..., 0]
        return logps, torch.zeros_like(logps), None


class TeacherOneOff(GKDTrainer):
    def generalized_jsd_loss(self, student_logits, teacher_logits, **options):
        return super().generalized_jsd_loss(student_logits, teacher_logits.roll(1, 1), **options)


class MeanOfEachBatch(GKDTrainer):
    def generalized_jsd_loss(self, num_items_in_batch, **options):
        return super().generalized_jsd_loss(**options)


TOOLS = {"format": "conversational", "tools": True}
ACCUMULATES = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
TWINS = {
    "rollout-intact: other prompt": (rolled("prompt_ids", "prompt_mask"), {}),
    "rollout-intact: cut": (changing(without_end), {}),
    "rollout-intact: runs on": (
        changing(lambda batch: {"completion_mask": torch.ones_like(batch["completion_mask"])}),
        {"pad_token_id": "eos"},
    ),
    "rollout-intact: prompt": (DropsAPromptToken, {}),
    "supervision-exact: tool output trained": (
        changing(lambda batch: {"tool_mask": torch.ones_like(batch["tool_mask"])}),
        TOOLS,
    ),
    "supervision-exact: not trained": (rolled("tool_mask", dims=1), TOOLS),
    "supervision-exact: truncated trained": (
        changing(lambda batch: {"completion_mask": (batch["completion_ids"] > 0).long()}),
        {"mask_truncated_completions": True, "max_completion_length": 3},
    ),
    "shift-exactly-once: wrong target": (ScoresOneOff, {}),
    "advantage-own: another's": (rolled("advantages"), {}),
    "advantage-own: other": (GroupsAcross, {"scale_rewards": "none"}),
    "advantage-own: reward": (RewardsOthers, {}),
    "fields-aligned: log-probabilities misplaced": (
        rolled("ref_per_token_logps", dims=1),
        {"beta": 0.5},
    ),
    "gradient-matches: misweighted": (DividesByLength, {}),
    "gradient-matches: rescaled": (
        changing(lambda batch: {"num_items_in_batch": batch["num_items_in_batch"] + 1}),
        {},
    ),
    "fields-aligned: teacher misplaced": (TeacherOneOff, {}),
    "split-irrelevant: differs": (MeanOfEachBatch, ACCUMULATES | {"one_micro_batch": True}),
}


@pytest.mark.parametrize("finding", TWINS)
def test_a_wrong_twin_is_caught_and_its_original_is_not(finding):
    twin, options = TWINS[finding]
    assert finding in findings(twin, **options)
    assert findings(twin.__bases__[0], **options) == set()


def test_old_log_probabilities_of_another_row():
    twin = rolled("old_per_token_logps")
    assert findings(twin, num_iterations=2) and not findings(trl.GRPOTrainer, num_iterations=2)


def test_leave_one_out_is_told_from_the_groups_mean():
    twin = changing(lambda batch: {"advantages": batch["advantages"] / 2}, trl.RLOOTrainer)
    assert findings(twin) and not findings(trl.RLOOTrainer)


def test_a_divisor_that_is_only_an_estimate_is_named():
    options = {"per_device_train_batch_size": 2, "steps_per_generation": 2}
    assert findings(trl.GRPOTrainer, **options) == {"gradient-matches: estimated divisor"}


@pytest.mark.parametrize("target", ["trl.grpo", "trl.rloo", "trl.gkd"])
def test_an_unknown_engine_is_refused(target):
    with pytest.raises(BadSetting, match="Cannot set engine=zero4"):
        load(Job(target=target, settings={"engine": "zero4"}))


@pytest.mark.parametrize(("engine", "evaluates"), [("zero2", False), ("zero3", True)])
@pytest.mark.long
def test_evaluating_first_is_searched_only_where_trainer_takes_it(engine, evaluates):
    job = Job(target="trl.grpo", layout=Layout(dp=2), settings={"engine": engine})
    with Session() as session, session.runner(job) as ranks:
        assert ranks.spec.by_name["do_eval"].accepts(True) == evaluates


def on_two_ranks(target, engine, options):
    """Return the violations of each rule that a case with accumulation breaks."""
    job = Job(target=target, layout=Layout(dp=2), settings={"engine": engine})
    options = job.settings | options | {"gradient_accumulation_steps": 2}
    case = Case(examples=EXAMPLES * 4, kind="rollout", layout=job.layout, options=options)
    with Session() as session, session.runner(job) as ranks:
        case = ranks.spec.normalise(case)
        verdicts = judge(Run(case, ranks.run(case)), rules_for(ranks.spec))
    assert verdicts.keys() >= {"gradient-matches", "rollout-intact"}
    return {rule: found for rule, found in verdicts.items() if found}


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "engine", "options"),
    [
        ("trl.grpo", "zero3", {"beta": 0.5}),
        ("trl.grpo", "fsdp2", {"beta": 0.5}),
        ("trl.rloo", "zero2", {"offload": "optimizer"}),
        ("trl.rloo", "fsdp1", {}),
    ],
    ids=str,
)
def test_a_sharded_trainer_weighs_each_token_as_documented(target, engine, options):
    assert on_two_ranks(target, engine, options) == {}


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "options"), [("ddp", {}), ("zero3", {"lmbda": 1.0}), ("fsdp2", {})], ids=str
)
def test_gkd_has_only_its_known_fault_under_each_engine(engine, options):
    """GKD divides by the ranks twice. tests/upstream shows that without seqcheck."""
    found = on_two_ranks("trl.gkd", engine, options)
    assert found.keys() == {"gradient-matches"}
    assert all("weights are 0.5 times" in each.message for each in found["gradient-matches"])
