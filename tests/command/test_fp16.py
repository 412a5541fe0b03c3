"""`seqcheck run` on a loop whose loss scaler skips the steps that overflow."""

import pytest
from verdicts import ROOT, assert_clean, finding, rules
from warm_loops import TORCHRUN, edited, run, use_forks

LOOP = (ROOT / "matrix/gpu/fp16_loop.py").read_text()
NOT_FUSED = ("fused=True", "fused=False")


@pytest.fixture
def check(tmp_path, monkeypatch):
    use_forks(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def check(*edits):
        text = LOOP
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "loop.py").write_text(text)
        return run(["1", str(tmp_path / "loop.py"), "{model}", "{data}"])

    return check


def scale(power):
    return ("init_scale=2.0**20", f"init_scale=2.0**{power}")


@pytest.mark.parametrize(
    "edits",
    [
        [],
        [NOT_FUSED],
        *(
            pytest.param([scale(power), *more], marks=pytest.mark.long)
            for power in (18, 19, 22)
            for more in ([], [NOT_FUSED])
        ),
    ],
)
def test_skipped_steps_are_no_fault_and_the_others_are_judged(check, edits):
    report = check(*edits)
    assert_clean(report)
    assert rules(report, "passed") >= {"gradient-matches", "supervision-exact", "dp-partition"}
    assert "gradient-matches" in rules(report, "skipped")


def test_a_wrong_loss_is_found_beside_skipped_steps(check):
    report = check(NOT_FUSED, ("scaler.scale(loss)", "scaler.scale(loss / 2)"))
    assert finding(report, "gradient-matches").cause == "rescaled"


def test_a_run_in_which_every_step_is_skipped_passes_no_gradient(check):
    report = check(NOT_FUSED, scale(60))
    assert not report.failures and "gradient-matches" not in rules(report, "passed")


@pytest.mark.long
def test_steps_that_deepspeeds_scaler_skips_are_no_fault(tmp_path):
    fp16 = '"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1},'
    edits = ('"gradient_clipping"', f'{fp16} "gradient_clipping"', "0, 48, 16", "0, 144, 16")
    command = [*TORCHRUN, edited("sharded", tmp_path, *edits), "{model}", "{data}", "zero2"]
    report = run(command, settings={"records": 144}, device="rehearsal", gpus=2)
    assert_clean(report)
    assert "gradient-matches" in rules(report, "passed")
    assert "gradient-matches" in rules(report, "skipped")
