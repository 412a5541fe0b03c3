"""Whole preflights, from the command line: the data, and the job on CPU ranks."""

import json
from pathlib import Path

import pytest
import transformers
from jobs import flagged, split, write_job
from verdicts import ROOT, rules

import seqcheck
from seqcheck import Layout, Report
from seqcheck.preflighting.job.job_check import scaled
from seqcheck.tiny.models import tiny_model, tiny_tokenizer

EXAMPLES = "examples/preflight"


@pytest.mark.parametrize(
    ("layout", "most", "smaller"),
    [
        ("dp=2,sp=2", 4, "dp=2,sp=2"),
        ("dp=64,sp=8", 8, "dp=2,sp=4"),
        ("dp=3,tp=8,cp=4", 4, "dp=2,tp=2,cp=2"),
    ],
)
def test_a_layout_is_scaled_down_with_every_axis_kept(layout, most, smaller):
    assert scaled(Layout.parse(layout), most) == Layout.parse(smaller)


@pytest.mark.long
def test_a_job_trains_its_own_architecture_and_is_shown_in_the_terminal_and_a_page(cli):
    tiny_tokenizer().save_pretrained("model")
    transformers.MistralConfig().save_pretrained("model")
    records = [split(2, 2), split(9, 1), split(1, 3)]
    config = {"attn_implementation": "flash_attention_2", "push_to_hub": True, "bf16": True}
    write_job(".", records, model_name_or_path="model", max_length=8, **config)
    done = cli("preflight", "--config", "job.yaml", "--json", "report.json")
    report = Report.load("report.json")
    assert done.exit_code == 0 and flagged(report) == {("has-supervision", "no target"): (2,)}
    (gradient,) = [r for r in report.results if r.rule == "gradient-matches"]
    assert (gradient.status, gradient.settings["model_type"]) == ("passed", "mistral")
    assert gradient.settings["attn_implementation"] == "flash_attention_2"
    assert any("flash" in stand_in for stand_in in gradient.stand_ins)
    assert "trained      3  t100; t101; <eos>" in done.output
    assert json.loads(Path("report.json").read_text())["results"][0]["rows"] == [2]
    cli("report", "report.json", "--html", "report.html")
    page = Path("report.html").read_text()
    assert 'title="trained: 3">[trained: 3]</span>' in page and "t101;" not in page


@pytest.mark.long
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_built_trainer_whose_cache_undoes_its_packing(tmp_path, use_cache):
    trainer = transformers.Trainer(
        tiny_model(),
        transformers.TrainingArguments(tmp_path, use_cpu=True, use_cache=use_cache),
        transformers.DataCollatorWithFlattening(),
        [{"input_ids": [20, 21, 1]}] * 4,
    )
    report = seqcheck.preflight(trainer)
    assert rules(report, "failed") == ({"documents-isolated"} if use_cache else set())


@pytest.mark.long
def test_a_layout_that_the_trainer_refuses_stops_the_job(cli):
    tiny_tokenizer().save_pretrained("words")
    Path("cp.yaml").write_text(
        "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}\n"
        "parallelism_config: {parallelism_config_cp_size: 2}"
    )
    write_job(".", [split(2, 2)] * 4, packing=True, pad_to_multiple_of=4)
    done = cli(
        "preflight", "--config", "job.yaml", "--accelerate", "cp.yaml", "--tokenizer", "words"
    )
    assert done.exit_code == 1 and "Packing is not compatible" in done.output
    assert "packing: false" in done.output


@pytest.fixture
def example(cli, tmp_path, monkeypatch):
    try:
        transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("The SmolLM2 tokenizer cannot be reached.")
    monkeypatch.chdir(ROOT)

    def run(config, *words):
        path = tmp_path / "report.json"
        done = cli("preflight", "--config", f"{EXAMPLES}/{config}", *words, "--json", path)
        return done, Report.load(path)

    return run


def test_planted_overlong_prompts_are_named_exactly(example):
    done, report = example("sft.yaml", "--data", f"{EXAMPLES}/overlong.jsonl", "--data-only")
    assert done.exit_code == 0 and flagged(report) == {
        ("has-supervision", "no target"): (4, 11, 17)
    }


@pytest.mark.long
@pytest.mark.parametrize("config", ["sft.yaml", "packing.yaml", "dpo.yaml"])
def test_a_sound_job_raises_no_alarm(example, config):
    done, report = example(config, "--accelerate", f"{EXAMPLES}/ddp.yaml")
    assert done.exit_code == 0 and flagged(report) == {}
    (gradient,) = [r for r in report.results if r.rule == "gradient-matches"]
    assert (gradient.status, gradient.layout) == ("passed", Layout(dp=2))


@pytest.mark.long
def test_packing_under_ulysses_is_stopped_with_its_cause(example):
    done, report = example("packing.yaml", "--accelerate", f"{EXAMPLES}/ulysses.yaml")
    (failure,) = report.failures
    assert done.exit_code == 1 and failure.trigger == {"packing": True}
    assert [s.changes for s in report.data.suggestions] == [{"packing": False}]
