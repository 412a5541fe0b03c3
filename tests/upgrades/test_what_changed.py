"""What is trained is compared between two runs, and with a snapshot."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import real_jobs
import warm_loops
from hypothesis import given
from hypothesis import strategies as st
from verdicts import ROOT
from warm_loops import TORCHRUN, edited

import seqcheck
from seqcheck.core.trained import UNNAMED, TrainedRecord
from seqcheck.report import changes, html
from seqcheck.trace.trained import Lister, TrainedOnce
from seqcheck.upgrades.diffing import diff

LOOP = ROOT / "examples/run/loop.py"
PROMPTS = ("[-100] * len(prompt) + answer", "[-100] + prompt[1:] + answer")
SHUFFLE = ("optimizer = ", "__import__('random').shuffle(rows)\noptimizer = ")
CUT = ("optimizer = ", "rows = [{k: v[:12] for k, v in r.items()} for r in rows]\noptimizer = ")
SMOOTHING = (
    "model(**batch, num_items_in_batch=targets).loss",
    "torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, batch['labels'][:, 1:], "
    "reduction='sum', label_smoothing=0.1) / targets",
)
EOS = 1


@pytest.fixture
def loop(tmp_path, monkeypatch):
    warm_loops.use_forks(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def loop(*edits, flags=(), **options):
        command = ["1", edited(LOOP, tmp_path, *edits), "{model}", "{data}", *flags]
        return warm_loops.run(command, **{"reruns": False, **options})

    return loop


PLAIN = []


@pytest.fixture
def plain(loop):
    """The report of the unchanged loop, which is run once for the whole file."""
    if not PLAIN:
        PLAIN.append(loop())
    return PLAIN[0]


def changed(old, new):
    found = diff(old.as_stored(), new.as_stored()).of("changed")
    return {change.result.cause: change.result.message for change in found}


def of_documents(documents):
    """Return a report of unnamed documents, each a list of ids and the length of its prompt."""
    uses = [
        TrainedOnce(
            UNNAMED, np.array(ids), np.where(np.arange(len(ids)) < prompt, -100, ids), 1 + at // 4
        )
        for at, (ids, prompt) in enumerate(documents)
    ]
    trained = Lister({EOS}, str).trained(uses, target="job")
    passed = seqcheck.Result(target="job", rule="no-crash", status="passed")
    return seqcheck.Report(results=(passed,), trained=(trained,))


def documents(long=0):
    lengths = [long or 12, *range(13, 24)]
    return [([*range(1000 * n, 1000 * n + size), EOS], 5) for n, size in enumerate(lengths, 1)]


def test_the_form_of_a_batch_is_no_change(loop, plain):
    left = ("model = ", "tokenizer.padding_side = 'left'\nmodel = ")
    for other in (loop(flags=["--packed"]), loop(flags=["--batch", "2"]), loop(*left)):
        assert other.trained[0].records == plain.trained[0].records
        assert diff(plain, other).exit_code == 0


@pytest.mark.parametrize(
    ("edits", "cause", "says"),
    [
        (PROMPTS, "prompts", "Prompts are now trained: 60% of tokens, and now 91%"),
        (("answer.append(tokenizer.eos_token_id)", "pass"), "end token", "The end token is gone"),
        (("loss.backward()", "(loss / 2).backward()"), "gradient", "0.5 times as large"),
        (("if args.mean_of_means", "if True"), "weights", "1 times the mean, and now"),
        (
            ("len(rows), 16)", "len(rows), 8)", "start + 16", "start + 8"),
            "step size",
            "now takes 8",
        ),
        (("optimizer = ", "rows = rows[:-1]\noptimizer = "), "records gone", "1 of 50"),
        (SMOOTHING, "smoothing", "was 0, and is now 0.1"),
        (("optimizer = ", "del rows[3]\noptimizer = "), "records gone", "1 of 50"),
        (CUT, "truncation", "all was kept, and now the start is"),
        (SHUFFLE, "order", "another order"),
    ],
)
def test_each_change_is_named_once(loop, plain, edits, cause, says):
    found = changed(plain, loop(*edits))
    assert list(found) == [cause]
    assert says in found[cause]


def test_a_leak_is_named(loop):
    plain = loop(flags=["--packed"])
    leaking = loop("use_cache=False", "use_cache=True", flags=["--packed"])
    assert "now sees its own past and other records" in changed(plain, leaking)["attention"]


@pytest.mark.long
def test_a_job_that_sets_no_seed_trains_the_same_every_time(loop):
    assert loop(*SHUFFLE).trained == loop(*SHUFFLE).trained


def test_every_format_says_what_changed_and_exits_1(loop, plain, cli):
    plain.save("old.json")
    loop(*PROMPTS, settings={"supervise": "all"}).save("new.json")
    done = cli("diff", "old.json", "new.json", "--markdown", "a.md", "--html", "a.html")
    assert done.exit_code == 1
    for text in (done.output, Path("a.md").read_text(), Path("a.html").read_text()):
        assert "Prompts are now trained" in text
        assert "token before" in text
    assert cli("diff", "old.json", "old.json").exit_code == 0


def test_an_older_report_is_not_taken_to_be_unchanged_in_silence():
    report = of_documents(documents())
    found = diff(replace(report, trained=()), report)
    assert "the old report does not hold it" in changes.as_markdown(found)
    assert "the old report does not hold it" in html.page_of_changes(found)


@pytest.mark.parametrize("length", [40, 200])
def test_the_kept_part_of_a_users_own_long_record_is_followed(length):
    (ids, prompt), *others = documents(length)
    end, start = (of_documents([(part, prompt), *others]) for part in (ids[-32:], ids[:32]))
    assert changed(end, start)["truncation"].startswith("Of long records, the end was kept")
    assert list(changed(of_documents(documents(length)), start)) == ["truncation"]


def test_weights_that_come_to_differ_within_a_record_are_a_change():
    tokens = np.arange(2, 12)
    passed = seqcheck.Result(target="job", rule="no-crash", status="passed")
    old, new = (
        seqcheck.Report(
            results=(passed,), trained=(Lister({EOS}, str).trained([use], target="job"),)
        )
        for weights in (np.ones(10), np.linspace(0.1, 1.9, 10))
        for use in [TrainedOnce("a", tokens, tokens, 1, weights)]
    )
    assert "now differ from token to token" in changed(old, new)["weights"]


def test_documents_that_are_joined_are_one_change():
    apart = documents()
    joined = [(sum((ids for ids, _ in apart[at : at + 4]), []), 5) for at in (0, 4, 8)]  # noqa: RUF017
    assert list(changed(of_documents(apart), of_documents(joined))) == ["documents"]


def test_a_users_own_text_is_stored_only_as_digests():
    report = of_documents(documents())
    assert "1003" in repr(report.trained)
    assert "1003" not in repr(report.as_stored().trained)


@given(st.lists(st.tuples(st.integers(2, 9), st.booleans()), min_size=1, max_size=30), st.data())
def test_a_line_reads_back_as_it_was_written(cells, data):
    tokens = np.array([token for token, _ in cells])
    labels = np.where([is_label for _, is_label in cells], tokens, -100)
    weights = np.full(len(cells), data.draw(st.sampled_from([1, -0.004, 3e5, np.inf, np.nan])))
    (line,) = (
        Lister({2}, str).trained([TrainedOnce("7+", tokens, labels, 3, weights)], target="").records
    )
    assert str(TrainedRecord.parse(line)) == line


def test_a_snapshot_fails_on_a_change_until_it_is_updated(loop):
    assert loop(snapshot="a.toml", update_snapshot=True).exit_code == 0
    written = Path("a.toml").read_text()
    assert loop(snapshot="a.toml", flags=["--packed"]).exit_code == 0
    prompts = {"snapshot": "a.toml", "settings": {"supervise": "all"}}
    with pytest.raises(AssertionError, match="Prompts are now trained"):
        loop(*PROMPTS, **prompts).raise_for_failures()
    assert Path("a.toml").read_text() == written
    assert loop("loss.backward()", "1 / 0", snapshot="a.toml", update_snapshot=True).exit_code == 2
    assert Path("a.toml").read_text() == written
    assert loop(*PROMPTS, update_snapshot=True, **prompts).exit_code == 0
    assert loop(*PROMPTS, **prompts).exit_code == 0


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.partition("records = [")[0], "cut short"),
        (lambda text: text.replace(" context", " kontext", 1), "does not describe a record"),
        (lambda text: text.replace("[[job]]", "<<<<<<< HEAD\n[[job]]"), "not valid TOML"),
        (lambda text: text.replace("schema = 1", "schema = 2"), "Upgrade seqcheck"),
        (lambda text: text.replace("labels = 319", "labels = 0"), "do not add up"),
        (lambda text: text.replace("trained x1", "trained x1.2.3"), "does not describe"),
        (lambda _: "", "is no snapshot"),
    ],
)
def test_a_damaged_snapshot_is_refused_before_the_command_runs(tmp_path, damage, says):
    path = tmp_path / "a.toml"
    path.write_text(damage((ROOT / "tests/data/snapshot-schema-1.toml").read_text()))
    with pytest.raises(seqcheck.CannotCheck, match=says):
        seqcheck.run("no-such-program", snapshot=path)


def test_a_missing_snapshot_is_an_error_and_another_file_is_never_overwritten(tmp_path):
    with pytest.raises(seqcheck.CannotCheck, match="There is no snapshot"):
        seqcheck.run("no-such-program", snapshot=tmp_path / "a.toml")
    (tmp_path / "train.py").write_text("import torch\n")
    with pytest.raises(seqcheck.CannotCheck, match="not overwritten"):
        seqcheck.run("no-such-program", snapshot=tmp_path / "train.py", update_snapshot=True)


def test_a_snapshot_of_the_first_format_still_holds_on_this_machine(loop):
    assert loop(snapshot=ROOT / "tests/data/snapshot-schema-1.toml").exit_code == 0


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ten_reruns_of_an_unchanged_job_report_nothing(tmp_path, ranks, dtype):
    cast = ("LM.from_pretrained(sys.argv[1]", f"LM.from_pretrained(sys.argv[1], dtype='{dtype}'")
    launch = [*TORCHRUN[:-1], f"--nproc-per-node={ranks}"]
    command = [*launch, edited("ddp", tmp_path, *cast), "{model}", "{data}"]
    options = {"snapshot": tmp_path / "a.toml", "max_examples": 1, "reruns": False}
    first = seqcheck.run(command, update_snapshot=True, **options)
    assert first.trained[0].is_half == (dtype == "bfloat16")
    for _ in range(10):
        again = seqcheck.run(command, **options)
        assert (again.exit_code, diff(first, again).exit_code) == (0, 0)
        assert again.trained == first.trained


@pytest.mark.long
def test_pytest_accepts_a_change(pytester):
    command = f"{sys.executable} {LOOP} {{model}} {{data}}"
    pytester.makepyfile(f"""
        import seqcheck

        def test_training():
            seqcheck.run({command!r}, snapshot="a.toml", max_examples=1).raise_for_failures()
    """)
    pytester.runpytest_subprocess().assert_outcomes(failed=1)
    pytester.runpytest_subprocess("--seqcheck-update").assert_outcomes(passed=1)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.long
def test_two_preflights_say_that_prompts_are_now_trained(tmp_path):
    model = real_jobs.model_folder(tmp_path / "model")
    records = [
        {"prompt": r["messages"][:-1], "completion": r["messages"][-1:]} for r in real_jobs.chats()
    ]
    data = real_jobs.write(tmp_path / "train.jsonl", records)
    reports = []
    for masks in ("true", "false"):
        config = tmp_path / "sft.yaml"
        config.write_text(f"model_name_or_path: {model}\ncompletion_only_loss: {masks}\n")
        reports.append(seqcheck.preflight(config, data=data, data_only=True))
    assert list(changed(*reports)) == ["prompts"]


@pytest.mark.long
def test_a_built_in_target_is_compared_and_bisected(cli):
    sides = ("--old", "trl==0.28.0", "--new", "trl==0.29.1")
    done = cli("compare", "trl.dpo", *sides, "--layout", "dp=1", "--max-examples", "4")
    assert "truncation_mode from keep_end to keep_start" in done.output
    ends = ("--good", "0.28.0", "--bad", "0.29.1", "--only", "training-unchanged")
    done = cli("bisect", "seqcheck-results/new.json", "--package", "trl", *ends)
    assert "It appears in trl 0.29." in done.output
