"""The code paths of `--device cuda`, with GPUs that are pretended. Nothing here runs on a GPU."""

from pathlib import Path

import pytest
from verdicts import ROOT, assert_clean, finding, rules

from seqcheck import Case, Example, Layout, Report
from seqcheck.processes.hardware import Hardware
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.search.check import Request, check_in
from seqcheck.search.session import GivenTarget, Session
from seqcheck.stand_ins.device import PRETENDED_GPUS
from seqcheck.targets.driver import Job
from seqcheck.trace.run import Run

PLANTED = f"{ROOT}/tests/support/gpu_targets.py:target"
UNEVEN = (Example(completion=2), Example(completion=6), Example(completion=4)) * 2

NOTES_ITS_IMPORTS = """
import os, torch, seqcheck
from seqcheck import reference

def note(gpu):
    with open({file!r}, "a") as file:
        print(os.environ.get("LOCAL_RANK", "-"), gpu, file=file)

{at_import}

def get_batch(loader, layout):
    assert not torch.backends.cuda.matmul.allow_tf32 and os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    return reference.broadcast_batch(next(loader) if loader else None, device="cuda")

target = seqcheck.Target(get_batch, kind="get_batch")
"""

SPOILS_ITS_CONTEXT = """
errors = []

def sharder(batch, rank, world_size):
    if batch["input_ids"].shape[1] >= 40:
        errors.append(IndexError("index out of bounds"))
    if errors:  # After a device-side assert, every later call on the GPU raises it again.
        raise errors[0]
    return batch
"""


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")  # as in NVIDIA's containers
        with Session(hardware=Hardware("rehearsal", ("0", "1", "2", "3"))) as shared:
            yield shared


def check(session, target, layout="tp=2", pins=(), max_examples=2, **settings):
    layouts = [Layout.parse(layout)]
    request = Request(settings=settings, layouts=layouts, pins=pins, max_examples=max_examples)
    return Report(results=tuple(check_in(session, GivenTarget(target), request)))


def train(session, layout="dp=1", **settings):
    """One case of `trl.sft`. Returns the first violation of each rule, and what rank 0 saw."""
    job = Job(target="trl.sft", layout=Layout.parse(layout), settings=settings)
    with session.runner(job) as ranks:
        case = ranks.spec.normalise(Case(examples=UNEVEN, layout=job.layout, options=settings))
        seen = ranks.run(case)
        verdicts = judge(Run(case, seen), rules_for(ranks.spec))
        assert seen[0].crash or ("gradient-matches" in verdicts and ranks.device == "rehearsal")
    return {rule: found[0].message for rule, found in verdicts.items() if found}, seen[0]


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        ("collective", "broadcast was given a CPU tensor"),
        ("default_device", "broadcast was given a CPU tensor"),
        ("moved_back", "all_reduce was given a CPU tensor"),
        ("arithmetic", "mul was given a tensor on the CPU, and one on the GPU"),
        ("model", "linear was given a tensor on the CPU, and one on the GPU"),
        ("numpy", "cannot become a NumPy array"),
    ],
)
def test_a_tensor_in_the_wrong_place_fails(session, mistake, says):
    assert says in finding(check(session, PLANTED, mistake=mistake), "no-crash").message


def test_what_is_legal_on_a_gpu_passes_and_says_that_it_was_rehearsed(session):
    report = check(session, PLANTED)
    assert_clean(report)
    assert "replicas-agree" in rules(report, "passed")
    for result in report.results:
        assert (result.device, result.stand_ins[0]) == ("rehearsal", PRETENDED_GPUS)


def test_receives_in_another_order_than_the_sends_fail_under_nccl(session):
    found = finding(check(session, PLANTED, mistake="receives_swapped"), "collectives-match")
    assert found.cause == "order" and "NCCL ignores tags" in found.message


def test_a_worker_is_not_used_again_after_a_crash(session, tmp_path):
    (tmp_path / "mine.py").write_text(SPOILS_ITS_CONTEXT)
    target = GivenTarget(f"{tmp_path}/mine.py:sharder")
    with session.runner(Job(target=target.name, kind="sharder"), target) as worker:
        (crashed,) = worker.run(Case(examples=(Example(completion=40),)))
        (after,) = worker.run(Case(examples=UNEVEN))
    assert worker.launcher is None and "index out of bounds" in crashed.crash.message
    assert after.crash is None


def test_a_target_that_left_its_gpu_alone_ran_on_the_cpu(session):
    report = check(session, PLANTED, "dp=2", mistake="stays_on_cpu")
    assert_clean(report)
    assert {result.device for result in report.results} == {"cpu"}


def test_what_cannot_be_pretended_is_not_the_targets_fault(session):
    (result,) = check(session, PLANTED, mistake="kernel").results
    assert result.status == "error" and "Check it on a real one" in result.message


def test_the_get_batch_example_moves_what_it_broadcasts(session):
    report = check(session, f"{ROOT}/examples/get_batch.py:target", "tp=2,cp=2")
    assert_clean(report)
    assert "shards-reassemble" in rules(report, "passed")


@pytest.mark.parametrize(
    ("at_import", "imports"),
    [
        ("note(None)", ["- None"]),
        # The first import has spoilt its process for forks, so each rank does its own.
        ("note(torch.cuda.current_device())", ["- 0", "0 0", "1 1"]),
    ],
)
def test_imports_are_few_and_a_rank_has_its_gpu_before_them(session, tmp_path, at_import, imports):
    notes, file = tmp_path / "notes", tmp_path / "mine.py"
    file.write_text(NOTES_ITS_IMPORTS.format(file=str(notes), at_import=at_import))
    report = check(session, f"{file}:target", max_examples=5)
    assert_clean(report)
    assert "replicas-agree" in rules(report, "passed")
    assert sorted(notes.read_text().splitlines()) == imports


def test_a_trainer_on_one_rank_sees_one_gpu(session):
    """With several, transformers would multiply its batch size by their number."""
    found, seen = train(session)
    assert found == {} and [len(b.arrays["input_ids"]) for b in seen.model_input] == [2, 2, 2]


def test_packed_documents_are_isolated_under_flash_attention_in_bf16(session):
    found, seen = train(session, attn_implementation="flash_attention_2", padding_free=True)
    assert found == {} and seen.steps[0].tolerance.logits > 0.01


def test_cp_in_fp32_is_given_widths_that_the_gpu_kernel_takes(session):
    assert train(session, "cp=2")[0] == {}
    assert "must match the size" in train(session, "cp=2", pad_to_multiple_of=4)[0]["no-crash"]


@pytest.mark.parametrize(
    "engine", ["zero2", *(pytest.param(f"zero{n}", marks=pytest.mark.long) for n in (0, 1, 3))]
)
def test_zero_in_bf16_is_judged_by_its_fp32_weights(session, engine):
    assert train(session, "dp=2", engine=engine, bf16=True)[0] == {}


@pytest.mark.long
@pytest.mark.parametrize("layout", ["dp=1", "dp=2"])
def test_offloaded_weights_are_fetched_before_they_are_used(session, layout):
    settings = {"engine": "zero3", "offload": "both", "gradient_accumulation_steps": 2}
    assert train(session, layout, **settings)[0] == {}


@pytest.mark.long
def test_megatrons_batch_is_moved_before_it_is_broadcast(session):
    report = check(session, "megatron.batch", "tp=2,cp=2", ("megatron-core==0.21.0",), 6)
    report.raise_for_failures()
    assert "replicas-agree" in rules(report, "passed") | rules(report, "warned")


@pytest.mark.long
@pytest.mark.parametrize("target", ["trl.sft", "trl.dpo"])
def test_a_trl_target_keeps_the_precision_of_its_accelerate_config(cli, target):
    Path("zero3.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 2\nmixed_precision: bf16\n"
        "deepspeed_config: {zero_stage: 3, zero3_init_flag: true, zero3_save_16bit_model: true}"
    )
    Path("m.toml").write_text(
        f'schema = 1\n[[cell]]\nname = "a"\ntarget = "{target}"\naccelerate = "zero3.yaml"\n'
        'max_examples = 3\npasses = ["no-crash", "gradient-matches"]\n'
        'settings = { dataset_storage = "files" }'  # DPO is known to lose rows in memory.
    )
    done = cli("matrix", "m.toml", "--device=rehearsal")
    assert done.exit_code == 0, done.output
