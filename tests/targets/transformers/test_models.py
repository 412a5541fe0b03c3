"""`transformers.models`, and the same check in preflight and the guard."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from jobs import split, write_job
from transformers import modeling_flash_attention_utils as flash
from transformers.loss.loss_utils import ForCausalLMLoss
from verdicts import ROOT

import seqcheck
from seqcheck.core.errors import BadSetting
from seqcheck.core.explain import explain_all
from seqcheck.core.report import Report
from seqcheck.core.step import LogitProbe, LossProbe, Step
from seqcheck.processes.local import Local
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.search.findings import MOST_PER_CAUSE
from seqcheck.search.searching import Request, search_results
from seqcheck.targets.driver import Job
from seqcheck.targets.transformers.models import (
    EXAMPLES,
    Models,
    probe_logits,
    probe_loss,
    random_model,
    rows_of,
)
from seqcheck.tiny.architectures import shrunk
from seqcheck.tiny.models import model_of, tiny_tokenizer

TARGET = "transformers.models"
ROWS = rows_of(EXAMPLES)
PACKED = {
    "input_ids": torch.tensor([[20, 21, 22, 30, 31]]),
    "labels": torch.tensor([[-100, 21, 22, -100, 31]]),
    "position_ids": torch.tensor([[0, 1, 2, 0, 1]]),
}


@pytest.fixture
def search(monkeypatch):
    """Runs the search in this process, and then takes the stand-in for flash attention away."""
    monkeypatch.setattr(flash, "_lazy_imports", flash._lazy_imports)

    def run(most=None, **settings):
        job = Job(target=TARGET, settings=settings)
        request = Request(max_examples=most)
        return search_results(Local(Models(job), 60), job, request, lambda *_: None, lambda: None)

    return run


def failed(results):
    return {(r.cause, *list(r.trigger.values())[1:]) for r in results if r.status == "failed"}


def causes(**parts):
    return [v.cause for found in judge([Step(**parts)], all_rules()).values() for v in found]


def packed_causes(model):
    measured = probe_logits(model, [row["input_ids"] for row in ROWS], ["position_ids"])
    about = {"model_type": "", "attention": "", "has_gpu_kernels": False}
    return causes(attention=LogitProbe(boundaries=["position_ids"], **about, **measured))


def tiny(model_type):
    torch.manual_seed(0)
    return model_of(shrunk(model_type))


def test_a_mixture_of_experts_passes_every_rule(search):
    results = search(model_type="mixtral")
    assert {r.rule: (r.status, r.cases) for r in results} == {
        "documents-isolated": ("passed", 9),
        "gradient-matches": ("passed", 2),
        "no-crash": ("passed", 11),
    }


@pytest.mark.long
def test_a_hybrid_leaks_under_positions_and_its_refusals_are_no_findings(search):
    results = search(model_type="olmo_hybrid")
    (leak,) = [r for r in results if r.is_finding]
    assert leak.trigger == {"model_type": "olmo_hybrid", "boundaries": "position_ids"}
    assert (leak.cause, leak.flaky) == ("leak", False)
    assert leak.table[0].cells[leak.table[1].marks[0]] == "b0"
    refused = {r.trigger["boundaries"] for r in results if r.status == "skipped"}
    assert refused == {"cu_seq_lens", "seq_idx", "all"}


def test_a_type_that_cannot_be_built_is_skipped_once_and_a_misspelt_one_is_refused(search):
    (skipped,) = [r for r in search(model_type="musicgen") if r.status != "inconclusive"]
    assert skipped.status == "skipped" and "No tiny model of type musicgen" in skipped.message
    with pytest.raises(BadSetting, match="qwen3_next"):
        search(model_type="qwen3next")


WRONG_LOSSES = {
    "unshifted": lambda logits, labels, **k: ForCausalLMLoss(
        logits, None, shift_labels=labels, **k
    ),
    "shifted twice": lambda logits, labels, **k: ForCausalLMLoss(
        logits[:, :-1].contiguous(), labels[:, 1:], **k
    ),
    "count ignored": lambda logits, labels, **k: ForCausalLMLoss(logits, labels, k["vocab_size"]),
    "other loss": lambda logits, labels, **k: ForCausalLMLoss(2 * logits, labels, **k),
}


@pytest.mark.parametrize("cause", WRONG_LOSSES)
def test_each_wrong_loss_has_its_cause(cause):
    model = tiny("llama")
    model.loss_function = WRONG_LOSSES[cause]
    assert causes(gradient=LossProbe(model_type="llama", **probe_loss(model, ROWS, 2))) == [cause]


@pytest.mark.parametrize("model_type", ["llava", "qwen2_5_vl", "glm4v_moe", "qwen2_audio"])
def test_a_multimodal_model_is_built_whole_and_trains_on_text(model_type):
    model = tiny(model_type)
    assert model.config.model_type == model_type
    ids = PACKED["input_ids"]
    assert model(input_ids=ids, labels=ids).loss.isfinite()


def test_no_weight_is_left_at_zero_to_hide_a_leak():
    assert any(not weight.any() for weight in tiny("recurrent_gemma").parameters())
    assert all(
        weight.all() for weight in random_model(shrunk("recurrent_gemma"), "sdpa").parameters()
    )


def test_positions_that_do_not_restart_are_told_from_a_leak():
    model = tiny("gpt2")
    table = model.transformer.wpe
    table.register_forward_pre_hook(lambda _, given: torch.arange(given[0].shape[-1])[None])
    assert packed_causes(model) == ["offset"]


@pytest.mark.parametrize("model_type", ["bamba", "lfm2", "lfm2_moe", "granitemoehybrid", "jamba"])
def test_a_tiny_hybrid_has_attention_and_its_other_layers(model_type):
    kinds = set(tiny(model_type).config.layer_types)
    assert len(kinds) == 2 and "full_attention" in kinds


def test_a_users_config_keeps_its_own_layers():
    for kinds, due in ((["full_attention"] * 4, []), (["full_attention"] * 3 + ["conv"], ["leak"])):
        own = transformers.Lfm2Config(num_hidden_layers=4, layer_types=kinds).to_dict()
        assert packed_causes(random_model(shrunk("lfm2", own), "sdpa")) == due


@pytest.mark.long
def test_the_guard_finds_an_architecture_that_leaks_once_and_draws_no_random_number():
    model = tiny("olmo_hybrid")
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="does not isolate") as caught, seqcheck.guard(model) as it:
        for _ in range(3):
            model(**PACKED).loss.backward()
    assert len([w for w in caught if "seqcheck" in str(w.message)]) == 1
    assert [(r.rule, r.cause, r.cases) for r in it.report.failures] == [
        ("documents-isolated", "leak", 3)
    ]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.long
def test_every_type_that_leaks_is_a_finding_and_is_named_once_in_the_terminal(search):
    leaks = [r for r in search(52, boundaries="position_ids") if r.cause == "leak"]
    types = [r.trigger["model_type"] for r in leaks]
    assert len(set(types)) == len(types) > MOST_PER_CAUSE
    text = explain_all(leaks)
    assert len(text.splitlines()) < 12 and all(name in text for name in types)


@pytest.mark.long
def test_the_guard_does_not_blame_layers_that_were_replaced():
    model = tiny("olmo_hybrid")
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states
    with pytest.warns(UserWarning, match="has replaced"), seqcheck.guard(model) as it:
        model(**PACKED).loss.backward()
    assert not it.report.failures


@pytest.mark.long
def test_the_guard_goes_on_if_its_process_cannot_start(monkeypatch):
    model = tiny("qwen2")
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.warns(UserWarning, match="cannot tell"), seqcheck.guard(model, on_failure="raise"):
        assert model(**PACKED).loss.isfinite()


def preflight(folder, config, **more):
    tiny_tokenizer().save_pretrained(folder / "model")
    config.save_pretrained(folder / "model")
    records = [split(2, 2), split(1, 2), split(1, 3)] * 2
    job = {"model_name_or_path": str(folder / "model"), "max_length": 12, "packing": True}
    report = seqcheck.preflight(write_job(folder, records, **job | more))
    (found,) = [r for r in report.results if (r.target, r.rule) == ("data", "documents-isolated")]
    return report, found


@pytest.mark.long
def test_preflight_fails_a_config_that_leaks_and_suggests_not_to_pack(tmp_path):
    report, found = preflight(tmp_path, transformers.MptConfig(), attn_implementation="eager")
    assert (found.status, found.cause, found.trigger) == ("failed", "leak", {"packing": True})
    assert [s.changes for s in report.data.suggestions] == [{"packing": False}]


@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen3NextConfig", "JambaConfig"])
def test_preflight_does_not_fail_a_hybrid_whose_gpu_kernels_may_isolate(tmp_path, name):
    report, found = preflight(tmp_path, getattr(transformers, name)())
    assert found.status == "inconclusive" and not report.failures
    assert any("need GPU kernels" in line for line in report.data.unchecked)


@pytest.mark.long
def test_findings_replay_and_become_scripts(cli):
    assert cli("check", TARGET, "--set", "model_type=ctrl", "--json", "r.json").exit_code == 1
    assert failed(Report.load("r.json").results) == {
        ("leak", "position_ids", "flash_attention_2"),
        ("miscounted", "right_padding", 1),
        ("miscounted", "right_padding", 2),
    }
    assert cli("replay", "r.json").exit_code == 1
    assert cli("script", "r.json", "--out", "scripts").exit_code == 0
    scripts = sorted(Path("scripts").glob("*.py"))
    assert len(scripts) >= 2
    for script in scripts:
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
        assert "AssertionError: The probed" in done.stderr
        assert "import seqcheck" not in script.read_text()


@pytest.mark.long
def test_the_table_in_the_docs_is_current_and_has_190_verdicts(search):
    generator = runpy.run_path(str(ROOT / "results/models.py"))
    page = generator["page"]()
    assert page == generator["PAGE"].read_text()
    assert int(page.partition(" have verdicts")[0].split()[-1]) >= 190


GUARDED = """
import os, transformers, seqcheck

class Guarded(transformers.Trainer):
    def train(self, *args, **kwargs):
        with seqcheck.guard(self) as guard:
            done = super().train(*args, **kwargs)
        for result in guard.report.results:
            if result.rule == "documents-isolated":
                print(os.environ["RANK"], result.status, file=open({log!r}, "a"))
        return done
"""


@pytest.mark.long
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_the_guard_probes_on_each_rank_and_leaves_sharded_training_right(tmp_path, engine):
    (tmp_path / "mine.py").write_text(GUARDED.format(log=str(tmp_path / "log")))
    settings = {"engine": engine, "collator": "flattening", "per_device_train_batch_size": 2}
    settings |= {"all_ones_mask": False, "use_cache": False, "attn_implementation": "sdpa"}
    report = seqcheck.check(
        f"{tmp_path}/mine.py:Guarded", layouts="dp=2", settings=settings, max_examples=3
    )
    assert [r.status for r in report.results if r.rule == "gradient-matches"] == ["passed"]
    assert set((tmp_path / "log").read_text().splitlines()) == {"0 passed", "1 passed"}
