"""The search of a command: faults that the first records never meet, and their witnesses."""

import json
import sys
from pathlib import Path

import pytest
from verdicts import ROOT, assert_clean, finding, rules
from warm_loops import edited, run, use_forks

from seqcheck import Report

QUICK = {"pads with EOS, and masks it"}
CHAT = {"format": "messages"}
ROW = "    return torch.tensor(prompt + answer), torch.tensor([-100] * (len(prompt) - 1) + answer + [-100])"  # noqa: E501


@pytest.fixture
def search(tmp_path, monkeypatch):
    use_forks(monkeypatch)

    def search(loop, *edits, ranks=1, max_examples=12, **options):
        command = [str(ranks), edited(loop, tmp_path, *edits), "{model}", "{data}"]
        return run(command, max_examples=max_examples, **options)

    return search


def case(name, *values):
    return pytest.param(*values, id=name, marks=() if name in QUICK else pytest.mark.long)


def cut(ids, labels):
    """Edits by which small_lm.py cuts its ids and its unshifted labels."""
    parts = "    ids, labels = prompt + answer, [-100] * len(prompt) + answer\n"
    return ROW, f"{parts}    return torch.tensor({ids}), torch.tensor({labels}[1:] + [-100])"


def not_tried(report):
    return " ".join(r.message for r in report.results if r.cause == "not tried")


def read(report):
    return " ".join(reading for result in report.results for reading in result.readings)


IN_PARTS = """    if len(prompt + answer) > 40:
        prompt = prompt[:2]
        answer = answer[:38]
    return torch.tensor(prompt"""
MASKS_ITS_PAD = ("    F.cross_entropy", "    labels[ids == pad] = -100\n    F.cross_entropy")
WRONG = [
    case(
        "pads with EOS, and masks it",
        "chat_by_hand",
        MASKS_ITS_PAD,
        CHAT,
        "one-terminator",
        {"pad_token": False},
    ),
    case(
        "adds two start tokens",
        "chat_by_hand",
        ('encode("")', 'encode("<bos>")'),
        CHAT,
        "tokens-conserved",
        {"bos": True},
    ),
    case(
        "forgets the start token in its labels",
        "chat_by_hand",
        (
            "labels = [-100] * len(ids)",
            "labels = []",
            "torch.tensor(labels)",
            "torch.tensor((labels + [-100])[: len(ids)])",
        ),
        CHAT,
        "shift-exactly-once",
        {"bos": True},
    ),
    case(
        "trains on the system prompt",
        "chat_by_hand",
        ('= message["role"] == "assistant"', '= message["role"] in ("assistant", "system")'),
        CHAT,
        "supervision-exact",
        {"system_prompt": True},
    ),
    case(
        "trains on a tool's turn",
        "chat_by_hand",
        ('= message["role"] == "assistant"', '= message["role"] not in ("user", "system")'),
        CHAT,
        "supervision-exact",
        {"tool_turn": True},
    ),
    case(
        "leaves the system prompt out",
        "chat_by_hand",
        ("in messages:", 'in (m for m in messages if m["role"] != "system"):'),
        CHAT,
        "tokens-conserved",
        {"system_prompt": True},
    ),
    case(
        "trains on the prompt of an empty answer",
        "labels_in_model",
        (
            "    for row, prompt in zip(labels, prompts, strict=True):\n        row[: len(prompt)]",
            "    for row, prompt, r in zip(labels, prompts, records, strict=True):\n"
            '        row[: len(prompt) * bool(r["completion"])]',
        ),
        {},
        "supervision-exact",
        {"empty_answer": True},
    ),
    case(
        "cuts its labels from the other end",
        "small_lm",
        cut("ids[-40:]", "labels[:40]"),
        {"max_length": 40, "truncation_mode": "keep_end"},
        "shift-exactly-once",
        {"long_record": True},
    ),
    case(
        "does so at a limit that is not declared",
        "small_lm",
        cut("ids[-40:]", "labels[:40]"),
        {},
        "shift-exactly-once",
        {"long_record": True},
    ),
    case(
        "cuts one token short",
        "small_lm",
        cut("ids[:39]", "labels[:39]"),
        {"max_length": 40},
        "supervision-exact",
        {"long_record": True},
    ),
    case(
        "gives a cut record an end token",
        "small_lm",
        cut("ids[:39] + ids[39:][-1:]", "(labels[:39] + labels[39:][-1:])"),
        {"max_length": 40},
        "one-terminator",
        {"long_record": True},
    ),
    case(
        "masks a prompt by its length in one byte",
        "small_lm",
        (
            "[-100] * (len(prompt) - 1) + answer",
            "[-100] * (n := (len(prompt) - 1) % 256) + prompt[n + 1 :] + answer",
        ),
        {},
        "supervision-exact",
        {"long_record": True},
    ),
    case(
        "sees only 128 tokens back",
        "small_lm",
        (
            "hidden = column > column[:, None]",
            "hidden = (column > column[:, None]) | (column < column[:, None] - 128)",
        ),
        {},
        "documents-isolated",
        {"long_record": True},
    ),
    case(
        "doubles a last step of one record",
        "small_lm",
        ("    loss.backward()", "    (loss * (2 if len(step) == 1 else 1)).backward()"),
        {},
        "gradient-matches",
        {"other_records": True},
    ),
    case(
        "loses its first step, if the last has one record",
        "small_lm",
        ("range(0, len(rows), 8)", "range(8 * (len(rows) % 8 == 1), len(rows), 8)"),
        {},
        "dp-partition",
        {"other_records": True},
    ),
]


@pytest.mark.parametrize(("loop", "edits", "settings", "rule", "trigger"), WRONG)
def test_a_fault_that_needs_another_case(search, loop, edits, settings, rule, trigger):
    report = search(loop, *edits, settings=settings)
    found = [r for r in report.failures if r.rule == rule]
    assert trigger in [r.trigger for r in found], [(r.rule, r.trigger) for r in report.failures]
    assert found[0].witness.row_count <= 17


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "edits", "settings", "says"),
    [
        ("chat_by_hand", (), CHAT, "12 cases"),
        ("small_lm", cut("ids[:40]", "labels[:40]"), {}, "under max_length=40"),
        ("small_lm", cut("ids[-40:]", "labels[-40:]"), {}, "truncation_mode=keep_end"),
        (
            "small_lm",
            cut("ids[:39] + ids[39:][-1:]", "(labels[:39] + labels[39:][-1:])"),
            {},
            "keeps_eos",
        ),
        ("small_lm", ("    return torch.tensor(prompt", IN_PARTS), {}, "truncation_mode=any"),
        ("small_lm", cut("ids[:40]", "labels[:40]"), {"max_length": 40}, "8 records and"),
        (
            "small_lm",
            ("for start in", "rows = [r for r in rows if len(r[0]) < 40]\nfor start in"),
            {},
            "drop",
        ),
    ],
)
def test_a_right_loop_passes_every_case(search, loop, edits, settings, says):
    report = search(loop, *edits, settings=settings)
    assert_clean(report)
    assert says in read(report)


@pytest.mark.long
@pytest.mark.parametrize("kept", ["64", "min(64, len(rows) // 8 * 8)"])
def test_a_limit_on_records_past_the_first_dataset_is_found(search, kept):
    """The second job also drops its last short step, for which the first run only warns."""
    report = search("small_lm", "for start in", f"rows = rows[: {kept}]\nfor start in")
    (found,) = report.failures
    assert found.rule == "dp-partition"
    assert found.witness.row_count > 64


@pytest.mark.long
def test_a_fixed_number_of_steps_may_leave_records_of_a_larger_dataset(search):
    report = search("small_lm", "for start in", "rows = (rows * 56)[:56]\nfor start in")
    assert "dp-partition" not in rules(report, "failed")


@pytest.mark.long
@pytest.mark.parametrize(("fits", "causes"), [("<=", []), ("<", ["lost"])])
def test_a_limit_that_drops_records_counts_the_template(search, fits, causes):
    template = ('encode(record["prompt"])', 'encode("Question: " + record["prompt"])')
    drops = ("for start in", f"rows = [r for r in rows if len(r[0]) {fits} 15]\nfor start in")
    settings = {"max_length": 15, "overflow": "drop"}
    report = search("small_lm", *template, *drops, settings=settings, max_examples=1)
    assert [result.cause for result in report.results if result.is_finding] == causes


@pytest.mark.long
def test_a_hang_on_fewer_records_fails(search):
    waits = "while len(rows) == 9:\n    __import__('time').sleep(1)\nfor start in"
    report = search("small_lm", "for start in", waits, max_examples=8)
    assert finding(report, "no-crash").status == "failed"
    assert report.exit_code == 1


@pytest.mark.long
def test_what_a_command_refuses_is_named(search):
    picky = ("for start in", "assert len(rows) % 2 == 0\nfor start in")
    short = (
        "    return torch.tensor(prompt",
        "    assert len(answer) < 100\n    return torch.tensor(prompt",
    )
    report = search("small_lm", *picky, *short)
    assert_clean(report)
    assert "datasets of 7 or 9 or 17" in not_tried(report)
    assert "a record of 200 tokens. It raises AssertionError" in not_tried(report)
    assert "Not judged with no pad token" in not_tried(search("labels_in_model", max_examples=2))


@pytest.mark.long
def test_a_start_token_before_the_completion_warns_unless_one_is_declared(search):
    twice = (", add_special_tokens=False", "")
    report = search("small_lm", *twice)
    assert (report.verdict, finding(report, "tokens-conserved").trigger) == (
        "REVIEW",
        {"bos": True},
    )
    assert search("small_lm", *twice, settings={"bos": True}, max_examples=1).exit_code == 1


@pytest.mark.long
def test_a_cache_of_the_first_records_is_not_taken_for_the_case(search, tmp_path):
    cached = (
        "for start in",
        'cache = Path(os.environ["SEQCHECK_OUTPUT"], "rows.pt")\n'
        "rows = torch.load(cache) if cache.exists() else rows\n"
        "torch.save(rows, cache)\nfor start in",
    )
    assert_clean(search("small_lm", *cached))


@pytest.mark.long
def test_records_that_another_process_prepares_are_searched_by_starting_again(tmp_path):
    script = edited("small_lm", tmp_path, *cut("ids[-40:]", "labels[:40]"))
    both = f"cp {{data}} {{output}}/copy && {sys.executable} {script} {{model}} {{output}}/copy"
    report = run(["sh", "-c", both], max_examples=None)
    assert "shift-exactly-once" in rules(report, "failed")
    assert "--max-examples 20 tries more" in not_tried(report)


@pytest.mark.long
def test_a_witness_is_replayed_and_accepted_and_goes_stale(cli, monkeypatch, tmp_path):
    use_forks(monkeypatch)
    words = ("1", edited("chat_by_hand", tmp_path, *MASKS_ITS_PAD), "{model}", "{data}")
    options = ("--set", "format=messages", "--max-examples", 3, "--json", "run.json")
    replay = ("replay", "run.json", "--command", " ".join(words))
    assert cli("run", *options, "--", *words).exit_code == 1
    assert cli(*replay).exit_code == 1
    cli("accept", "run.json", "--known", "known.json", "--reason", "We have a pad token.")
    stored = json.loads(Path("known.json").read_text())["findings"]
    assert {len(entry["witness"]["examples"]) for entry in stored} == {1}
    options = (*options[:-1], "again.json", "--known", "known.json")
    assert cli("run", *options, "--", *words).exit_code == 0
    edited("chat_by_hand", tmp_path)
    assert cli(*replay).exit_code == 0
    cli("run", *options, "--", *words)
    assert sum(r.stale for r in Report.load("again.json").results) == len(stored)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [{"template": "qwen3"}, {"template": "llama3"}, {"model_type": "gemma2"}],
    ids=lambda settings: str(*settings.values()),
)
def test_the_model_takes_a_real_template_or_another_architecture(settings):
    words = ("trl", "sft", "--config", f"{{config:{ROOT}/examples/run/trl.yaml}}")
    settings = {"format": "conversational_prompt_completion", **settings}
    assert_clean(run(words, settings=settings, max_examples=2))


@pytest.mark.long
def test_documents_may_be_shifted_before_they_join_a_stream(search):
    stream = (
        'texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).open()]\n'
        "each = [torch.tensor([*tokenizer.encode(text).ids, 1]) for text in texts]\n"
        "ids, labels = (torch.cat([d[n:][: len(d) - 1] for d in each]) for n in (0, 1))\n"
        "rows = [*zip(ids.split(16), labels.split(16))]  # "
    )
    settings = {"format": "text", "cross_documents": True, "bos": True}
    assert_clean(search("small_lm", "rows = ", stream, settings=settings, max_examples=1))


@pytest.mark.long
@pytest.mark.parametrize("labels", ["F.pad(block[1:-1], (0, 1), value=-100)", "block[1:]"])
def test_a_stream_that_drops_its_remainder_passes_every_case(search, labels):
    stream = (
        'texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).open()]\n'
        "ids = [token for text in texts for token in (*tokenizer.encode(text).ids, 1)]\n"
        "blocks = torch.tensor(ids).unfold(0, 17, 16)\n"
        f"rows = [(block[:-1], {labels}) for block in blocks]  # "
    )
    settings = {"format": "text", "cross_documents": True}
    assert_clean(search("small_lm", "rows = ", stream, settings=settings, max_examples=40))
