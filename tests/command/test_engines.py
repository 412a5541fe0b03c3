"""`seqcheck run` on two ranks, under each way to shard a model or a row."""

import json

import pytest
from verdicts import assert_clean, finding, rules
from warm_loops import TORCHRUN, edited

from seqcheck.command.runner import run
from seqcheck.command.variants import EAGER

pytestmark = pytest.mark.long
JUDGED = {"supervision-exact", "documents-isolated", "gradient-matches", "dp-partition"}


@pytest.fixture
def check(tmp_path):
    def check(loop, *words, edits=(), **settings):
        command = [*TORCHRUN, edited(loop, tmp_path, *edits), "{model}", "{data}", *words]
        return run(command, settings=settings, device="rehearsal", gpus=2, max_examples=1)

    return check


def assert_judged(report, layout):
    assert_clean(report)
    assert rules(report, "passed") >= JUDGED
    assert not rules(report, "skipped")
    assert {str(result.layout) for result in report.results} == {layout}


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2", "zero1", "zero2", "zero3"])
def test_a_sharded_model(check, engine):
    assert_judged(check("sharded", engine, records=48), "dp=2")
    wrong = check("sharded", engine, edits=(".loss * world", ".loss"), records=48)
    assert "0.5 times" in finding(wrong, "gradient-matches").message


@pytest.mark.parametrize(
    ("engine", "layout", "config"),
    [
        ("ddp", "dp=2", {"torch_compile": True}),
        ("ddp", "dp=2", {"packing": True, "max_length": 48}),
        ("fsdp2", "dp=2", {}),
        ("zero3", "dp=2", {}),
        ("fsdp2", "cp=2", {"pad_to_multiple_of": 4, "bf16": True}),
    ],
)
def test_trl_with_gradient_checkpointing(check, engine, layout, config):
    config = {"gradient_checkpointing": True, **config}
    report = check("sft_trainer", engine, layout, json.dumps(config))
    assert_judged(report, layout)
    assert (EAGER in report.results[0].stand_ins) == ("torch_compile" in config)


def test_a_rank_whose_shard_is_all_padding_keeps_step_with_the_other(check):
    report = check("sft_trainer", "fsdp2", "cp=2", '{"pad_to_multiple_of": 128}', records=16)
    assert_clean(report)
    assert "supervision-exact" in rules(report, "passed")


@pytest.mark.parametrize("engine", ["zero1", "zero3"])
def test_ulysses_takes_the_mean_of_its_micro_batches_means(check, engine):
    words = ("sft_trainer", engine, "sp=2", '{"pad_to_multiple_of": 2}')
    assert "--set loss=batch_mean" in finding(check(*words), "gradient-matches").message
    assert_judged(check(*words, loss="batch_mean"), "sp=2")


AVERAGES = """for name, parameter in model.named_parameters():
        "experts" in name and dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    model.step()"""
NEVER_REDUCES = "model._reduce_expert_gradients = lambda *_: None\ncollate ="


def test_experts_that_start_equal_are_copies_only_where_they_are_the_same_expert(check):
    assert_judged(check("deepspeed_moe", "2", records=48), "dp=2")
    averaged = check("deepspeed_moe", "2", edits=("model.step()", AVERAGES), records=48)
    assert "must not be averaged" in finding(averaged, "replicas-agree").message
    apart = check("deepspeed_moe", "1", edits=("collate =", NEVER_REDUCES), records=48)
    assert "different gradients to model.layers.0.mlp" in finding(apart, "gradient-matches").message


ON_TP_RANKS = """class Groups:
    alone = dist.new_subgroups(1)[0]
    get_model_parallel_group = lambda: dist.group.WORLD
    get_model_parallel_world_size = dist.get_world_size
    get_model_parallel_rank = dist.get_rank
    get_data_parallel_group = lambda: Groups.alone
    get_data_parallel_world_size = lambda: 1
    get_data_parallel_rank = lambda: 0
rank, world = 0, 1
config ="""


def test_ranks_that_split_only_their_experts_are_tp_peers(check):
    edits = ("config =", ON_TP_RANKS, "config=config", "config=config, mpu=Groups")
    edits += ("dist.all_reduce(count)", "", 'gpu": 8', 'gpu": 16')
    assert_judged(check("deepspeed_moe", "2", edits=edits, records=48), "tp=2")
