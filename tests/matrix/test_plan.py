"""What a matrix will run, and why it skips the rest."""

from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from verdicts import ROOT

from seqcheck import CannotCheck, Layout, Report
from seqcheck.matrix import definition
from seqcheck.matrix.plan import plan, shard
from seqcheck.matrix.runner import default_jobs
from seqcheck.processes.hardware import Hardware


def planned(text, hardware=None):
    Path("m.toml").write_text(f'[[cell]]\nname = "c"\n{text}')
    return {
        each.name: each for each in plan(definition.load(Path("m.toml")), hardware or Hardware())
    }


def test_gates_hold_the_trainer_fixed_and_skip_what_it_does_not_declare(cli):
    cells = planned('target = "trl.sft"\nversions = { accelerate = ["1.9", "floor"] }')
    below, floor = cells.values()
    fixed = {f"{name}=={metadata.version(name)}" for name in ("trl", "transformers")}
    assert (set(below.cell.pins) - fixed, len(below.cell.pins)) == ({"accelerate==1.9.0"}, 3)
    assert (below.runs, floor.name, bool(floor.runs)) == ((), "c[accelerate=1.12.0]", True)
    listed = cli("matrix", "m.toml", "--list").output
    assert "skipped: trl 1.20.0 declares accelerate>=1.12.0." in listed
    assert [path.name for path in Path().iterdir()] == ["m.toml"]


def test_a_users_floor_is_that_of_the_nearest_project_file():
    cells = plan(definition.load(ROOT / "examples/trainer/gates.toml"), Hardware(), "unguarded")
    releases = [each.cell.pins[0].partition("==")[2] for each in cells]
    assert releases[:5] == ["1.4.0", "1.9.0", "1.10.1", "1.11.0", "1.12.0"] and len(cells) == 6
    assert [[e.says for e in each.cell.finds] for each in cells[1:5]] == [
        ["parallelism_config"],
        ["sp_enabled"],
        ["sp_enabled"],
        [],
    ]


def test_a_run_of_nothing_but_skips_has_checked_nothing(cli):
    planned('target = "trl.sft"\npins = ["trl==1.20.0", "accelerate==1.9.0"]')
    done = cli("matrix", "m.toml")
    (result,) = Report.load("seqcheck-results/report.json").results
    assert (done.exit_code, result.status, "declares" in result.message) == (2, "skipped", True)


def test_exclusions_cross_axes_options_and_releases(cli):
    cells = planned(
        """target = "reference"
        layout = { tp = [1, 2], cp = [1, 2] }
        each = [{ packed = [false, true] }]
        versions = { six = ["1.15", "1.16"] }
        exclude = [
            { tp = 2, cp = 2, packed = true, reason = "too slow" },
            { six = "<1.16", tp = 1 },
        ]"""
    )
    assert [sum(len(points) for _, points in each.runs) for each in cells.values()] == [3, 7]
    (skip,) = cells["c[six=1.16.0]"].skips
    assert (skip.layout, skip.message) == (Layout(tp=2, cp=2), "too slow")


def test_what_is_too_large_for_the_gpus_is_skipped_with_what_replays_it(cli):
    text = 'target = "reference"\nlayout = "tp=4"\nfinds = [{ rule = "pure" }]\n'
    cells = planned(f'{text}[[cell]]\nname = "d"\nreplays = "c"', Hardware("cuda", ("0", "1")))
    assert [skip.message for each in cells.values() for skip in each.skips] == [
        "It needs 4 GPUs on a node, which has 2.",
        "It replays c, which is skipped.",
    ]


@pytest.mark.parametrize("words", [("matrix",), ("check", "reference")])
def test_cuda_without_a_gpu_is_refused(cli, monkeypatch, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = cli(*words, "--device=cuda", *["--only=reference"] * (len(words) == 1))
    assert (done.exit_code, "needs a GPU" in done.output) == (2, True)


@pytest.mark.parametrize("count", [1, 2, 5, 12])
def test_shards_cover_each_cell_once_and_keep_replays_with_their_source(count):
    cells = plan(definition.load(ROOT / "matrix/single-process.toml"), Hardware())
    parts = [shard(cells, f"{index + 1}/{count}") for index in range(count)]
    assert sorted(each.name for part in parts for each in part) == sorted(c.name for c in cells)
    assert max(map(len, parts)) - min(map(len, parts)) <= 2
    for part in parts:
        assert {each.cell.replays for each in part} <= {None, *(each.name for each in part)}


@pytest.mark.parametrize("text", ["0/2", "3/2", "half", "99/99"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(CannotCheck, match=r"[Ss]hard"):
        shard(plan(definition.load(definition.DEFAULT), Hardware(), "reference"), text)


def test_a_cell_takes_its_layout_and_engine_from_an_accelerate_config(cli):
    (each,) = planned(
        f'target = "trl.sft"\naccelerate = "{ROOT}/matrix/zero3-ulysses.yaml"'
    ).values()
    assert (each.layouts, each.cell.launcher) == ([Layout(sp=2)], "accelerate")
    assert each.cell.settings == {"engine": "zero3"}


@pytest.mark.parametrize(
    ("section", "settings"),
    [
        ("zero_stage: 2, offload_optimizer_device: cpu", {"offload": "optimizer"}),
        ("zero_stage: 2, offload_param_device: cpu", {}),
        ("deepspeed_config_file: ds.json", {"deepspeed_config": "ds.json"}),
    ],
)
def test_an_accelerate_config_keeps_its_offloading_and_its_deepspeed_file(cli, section, settings):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    Path("a.yaml").write_text(
        f"distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {{{section}}}"
    )
    (each,) = planned('target = "trl.sft"\naccelerate = "a.yaml"').values()
    assert each.cell.settings == {"engine": "zero2", **settings}


def test_jobs_default_to_the_cores_as_far_as_the_ranks_fit_in_memory(cli, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=32 << 30))
    small, large = (planned(f'target = "reference"\nlayout = "dp={n}"')["c"] for n in (2, 128))
    assert [default_jobs(cells, Hardware()) for cells in ([small], [small, large])] == [8, 1]


def test_a_file_is_included_once_however_often_it_is_named(cli):
    Path("b.toml").write_text('include = ["a.toml"]\n[[cell]]\nname = "b"\ntarget = "reference"')
    Path("a.toml").write_text('include = ["b.toml", "./b.toml"]')
    assert [cell.name for cell in definition.load(Path("a.toml"))] == ["b"]


def test_what_was_built_ahead_runs_with_no_network(cli, monkeypatch):
    monkeypatch.setenv("SEQCHECK_CACHE", str(Path("cache").absolute()))
    planned(
        'target = "reference"\nlayout = "dp=1"\nmax_examples = 2\nversions = { six = "newest" }'
    )
    assert cli("matrix", "m.toml", "--build").exit_code == 0
    assert not Path("seqcheck-results").exists()
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    done = cli("matrix", "m.toml")
    assert (done.exit_code, "six==" in done.output) == (0, True), done.output


@pytest.mark.parametrize(
    ("entries", "says"),
    [
        ("distributed_type: 'NO'", "starts one process"),
        (
            "distributed_type: FSDP\nparallelism_config: {parallelism_config_cp_size: 2}",
            "multiply to 2",
        ),
    ],
)
def test_an_accelerate_config_that_would_not_start_its_ranks_is_refused(cli, entries, says):
    Path("a.yaml").write_text(f"num_processes: 8\n{entries}")
    with pytest.raises(CannotCheck, match=says):
        planned('target = "trl.sft"\naccelerate = "a.yaml"')
