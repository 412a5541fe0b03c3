"""`seqcheck preflight -- COMMAND`, on an 8B model's folder that has no weights."""

import json
import sys
from pathlib import Path

import pytest
import real_jobs
from real_jobs import CUT, EMPTY, ZERO_3, chats, named, write
from warm_loops import edited

import seqcheck

PLANTED = {
    ("truncation-per-example", "cut"): (CUT,),
    ("one-terminator", "no end token"): (CUT,),
    ("has-supervision", "empty answer"): (EMPTY,),
}
NO_LOADER = (
    "torch.utils.data.DataLoader(rows, 8, shuffle=True, drop_last=True, collate_fn=collate)",
    "(collate(rows[at : at + 8]) for at in range(0, len(rows), 8))",
)
SFT = {
    "model_name_or_path": "model",
    "dataset_name": "data",
    "output_dir": "out",
    "max_length": 256,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "report_to": "none",
}


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real_jobs.model_folder("model")
    write("data/train.jsonl", chats(planted=True))


def own_job(*edits, **options):
    command = [sys.executable, edited("own_job", Path.cwd(), *edits), "model", "data/train.jsonl"]
    return seqcheck.preflight(command, **{"data": "data/train.jsonl", **options})


def trl(kind, config, *launch, **options):
    Path("job.yaml").write_text(json.dumps(config))
    command = ["trl", kind, "--config", "job.yaml", *launch]
    return seqcheck.preflight(command, data="data/train.jsonl", **options)


def test_a_job_of_ones_own_gets_its_records_named_and_leaves_no_file():
    report = own_job()
    assert named(report) == PLANTED
    assert (report.verdict, report.data.seen) == ("REVIEW", 60)
    assert "tiny copy of LlamaForCausalLM" in report.data.notes[0]
    assert not [r for r in report.results if r.link]
    assert sorted(path.name for path in Path().iterdir()) == ["data", "model", "own_job.py"]
    report.save("report.json")
    assert "very long" not in Path("report.json").read_text()
    assert seqcheck.Report.load("report.json").data.roles == report.data.roles


def test_records_in_memory_are_refused_for_a_command():
    with pytest.raises(seqcheck.CannotCheck, match="the path or hub name that the job reads"):
        seqcheck.preflight(["trl"], data=[{"text": "a"}])


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([], "Give a command after"),
        (["--config", "job.yaml", "--", "trl"], "Give a command after"),
        (["--data-only", "--", "trl"], "--data-only is for a TRL config"),
        (["--gpus", "2", "--config", "job.yaml"], "--gpus is for a command"),
        (["--", "trl", "sft", "{model}"], "leave {model} out"),
        (["--data", "absent.jsonl", "--", "trl"], "There is no file"),
        (["--data", "bad.parquet", "--", "trl"], "Cannot load bad.parquet. It is not a whole"),
        (["--data", "data/train.jsonl", "--row", "61", "--", "trl"], "no record 61"),
        (["--set", "max_length=8", "--", "trl"], "max_length"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, words, says):
    Path("bad.parquet").write_text("text")
    done = cli("preflight", *words)
    assert done.exit_code == 2
    assert says in done.output


@pytest.mark.long
def test_a_job_with_no_loader_is_shown_the_records_that_matter():
    records = chats(3000)
    records[2500], records[2900] = (chats(planted=True)[at - 1] for at in (CUT, EMPTY))
    before = Path(write("data/train.jsonl", records)).read_bytes()
    report = own_job(*NO_LOADER)
    assert set(named(report).values()) == {(2501,), (2901,)}
    assert 40 < report.data.seen < 100
    assert report.verdict == "NOT CHECKED"
    with pytest.raises(seqcheck.CannotCheck, match=r"3,000 records were not seen.*no DataLoader"):
        report.raise_for_failures()
    assert Path("data/train.jsonl").read_bytes() == before


@pytest.mark.long
def test_a_job_with_no_loader_passes_only_once_every_record_was_seen():
    write("data/train.jsonl", chats(24))
    assert own_job(*NO_LOADER).verdict == "READY"
    with pytest.raises(seqcheck.CannotCheck, match=r"Only \d batches were judged"):
        own_job(*NO_LOADER, data=None).raise_for_failures()


@pytest.mark.long
def test_a_second_run_that_fails_is_no_pass():
    write("data/train.jsonl", chats(100))
    report = own_job(*NO_LOADER, "rows = [", "assert records[60:], 'Too few.'\nrows = [")
    assert report.exit_code == 2
    with pytest.raises(seqcheck.CannotCheck, match=r"(?s)failed when it was run on.*Too few"):
        report.raise_for_failures()


@pytest.mark.long
def test_labels_that_the_loop_changes_are_read_from_the_model():
    report = own_job(
        "labels=labels.cuda()", "labels=ids.where(ids != tokenizer.pad_token_id, -100).cuda()"
    )
    assert report.data.roles["user"] > report.data.roles["assistant"] / 2


@pytest.mark.long
def test_a_wrong_label_stops_the_launch_and_shows_in_the_view():
    report = own_job("labels=labels.cuda()", "labels=labels.roll(-1, 1).cuda()", data=None)
    assert report.verdict == "DO NOT LAUNCH"
    assert any(span.target for view in report.data.views for span in view.spans)
    paddings = [[span.role for span in view.spans].count("padding") for view in report.data.views]
    assert max(paddings) == 1


@pytest.mark.long
def test_another_usual_mean_only_warns():
    loop = "for at, (ids, labels) in enumerate(batches):"
    step = "    if at % 2 == 0:\n        continue\n    optimizer.step()"
    edits = ("for ids, labels in batches:", loop, "    optimizer.step()", step)
    report = own_job(*edits, ".loss.backward()", ".loss.div(2).backward()", data=None)
    (mean,) = [r for r in report.warnings if r.rule == "gradient-matches"]
    assert "--set loss=batch_mean" in mean.message and report.exit_code == 0
    assert any(" of 60 documents" in warning.message for warning in report.warnings)


@pytest.mark.long
def test_attention_is_judged_under_reentrant_checkpointing():
    enable = "model.gradient_checkpointing_enable({'use_reentrant': True})\noptimizer = "
    report = own_job("optimizer = ", enable)
    assert named(report) == PLANTED
    assert not [r for r in report.results if r.link]


@pytest.mark.long
def test_other_data_than_the_jobs_is_no_pass():
    other = write("other.jsonl", [{"text": "Nothing of the kind is in the job's own file."}])
    assert own_job(data=other).verdict == "NOT CHECKED"


@pytest.mark.long
def test_rows_that_would_not_fit_in_memory_are_refused():
    real_jobs.model_folder("model", vocabulary=250_000)
    write("data/train.jsonl", [{"messages": [{"role": "assistant", "content": "x" * 200_000}]}] * 8)
    with pytest.raises(seqcheck.CannotCheck, match=r"200,0\d\d tokens would not fit.*lower the"):
        own_job("ids[:256]", "ids", "labels[:256]", "labels")


@pytest.mark.long
def test_no_weights_are_downloaded(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    fetch = f"import huggingface_hub as hub\nhub.snapshot_download({name!r})\ntokenizer = "
    report = own_job("sys.argv[1]", repr(name), "tokenizer = ", fetch)
    assert report.data.seen == 60
    files = {path.name for path in (tmp_path / "hub").rglob("*")}
    assert "config.json" in files
    assert "model.safetensors" not in files


@pytest.mark.long
def test_a_large_model_that_is_not_transformers_is_refused():
    with pytest.raises(seqcheck.CannotCheck, match="no tiny copy can stand in"):
        own_job("optimizer = ", "torch.nn.Linear(50_000, 50_000, device='meta')\noptimizer = ")


@pytest.mark.long
@pytest.mark.parametrize("packing", [False, True])
def test_a_trl_job_on_8_gpus_names_the_records_that_its_config_does(packing):
    Path("zero3.json").write_text(json.dumps(ZERO_3))
    config = SFT | {"packing": packing, "attn_implementation": "flash_attention_2", "bf16": True}
    report = trl("sft", config | {"deepspeed": "zero3.json"}, "--num_processes", "8")
    Path("job.yaml").write_text(json.dumps(config))
    by_config = seqcheck.preflight("job.yaml", data_only=True)
    assert named(report) == named(by_config) == PLANTED
    assert "2 of 8 ranks" in report.data.notes[0]
    assert not [r for r in report.results if r.link]
    for total in ("trained", "context", "roles"):
        assert getattr(report.data, total) == getattr(by_config.data, total)


@pytest.mark.long
def test_an_end_token_that_also_pads_is_seen_to_be_trained_through_a_tied_head():
    file = Path("model/config.json")
    config = json.loads(file.read_text())
    tied = {"tie_word_embeddings": True, "pad_token_id": config["eos_token_id"]}
    file.write_text(json.dumps(config | tied))
    assert named(trl("sft", SFT)) == PLANTED


@pytest.mark.long
def test_dpo_gets_a_tiny_reference_model_too():
    records = [
        {"prompt": r["messages"][:-1], "chosen": r["messages"][-1:], "rejected": [rejected]}
        for r in chats(planted=True)
        for rejected in [{"role": "assistant", "content": "No idea."}]
    ]
    write("data/train.jsonl", records)
    assert named(trl("dpo", SFT)) == PLANTED


@pytest.mark.long
def test_a_reward_model_is_not_held_to_labels():
    rejected = [{"role": "assistant", "content": "No idea."}]
    sides = ((record["messages"], record["messages"][:-1] + rejected) for record in chats())
    write("data/train.jsonl", [{"chosen": one, "rejected": other} for one, other in sides])
    report = trl("reward", SFT)
    assert not named(report)
    assert report.data.seen == 60


@pytest.mark.long
def test_a_job_that_cuts_every_label_off_is_stopped():
    assert own_job("ids[:256]", "ids[:6]", "labels[:256]", "labels[:6]").verdict == "DO NOT LAUNCH"


@pytest.mark.long
def test_a_quantised_lora_job_goes_through():
    lora = {"use_peft": True, "load_in_4bit": True, "optim": "paged_adamw_8bit"}
    report = trl("sft", SFT | lora, pins=["peft"])
    assert named(report) == PLANTED
    assert "no quantisation" in report.data.notes[0]


@pytest.mark.long
def test_a_config_is_checked_on_the_releases_that_it_is_for():
    Path("job.yaml").write_text(json.dumps(SFT | {"warmup_ratio": 0.1}))
    assert ("no-crash", "removed keys") in named(seqcheck.preflight("job.yaml", data_only=True))
    report = seqcheck.preflight("job.yaml", pins=["trl==0.23.0"], data_only=True)
    assert named(report) == PLANTED
    assert {r.versions["trl"] for r in report.results} == {"0.23.0"}
