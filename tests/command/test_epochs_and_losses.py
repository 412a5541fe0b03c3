"""A command's records in every epoch, its resumes, its losses, and what a pass needs."""

import sys

import pytest
from verdicts import assert_clean
from warm_loops import edited, run, use_forks

QUICK = {"a short second epoch", "one order", "a held-out split", "swaps its pairs"}
STEPS = "for start in range(0, len(rows), 8):\n    step = rows[start : start + 8]"
RECORDS, WEIGHTS = "dp-partition", "gradient-matches"


@pytest.fixture
def check(tmp_path, monkeypatch):
    use_forks(monkeypatch)

    def check(loop, *edits, words=(), **options):
        return run(["1", edited(loop, tmp_path, *edits), "{model}", "{data}", *words], **options)

    return check


def case(name, *values):
    return pytest.param(*values, id=name, marks=() if name in QUICK else pytest.mark.long)


def findings(report):
    return {(r.status, r.rule, r.cause) for r in report.results if r.is_finding}


def gaps(report):
    return {(r.link, r.status) for r in report.results if r.link}


def epochs(*orders):
    """Edits by which small_lm.py trains on each of these lists in turn."""
    shuffled = "import random\nmixed = lambda n: random.Random(n).sample(rows, len(rows))\n"
    steps = f"[o[at : at + 8] for o in [{', '.join(orders)}] for at in range(0, len(o), 8)]"
    return STEPS, f"{shuffled}for step in {steps}:"


def evaluating(rows):
    padded = f"nn.utils.rnn.pad_sequence([ids for ids, _ in {rows}], True)"
    return "    model.zero_grad()", f"    model.zero_grad()\n    torch.no_grad()(model)({padded})"


LOADED = "from itertools import chain, islice\n"
LOADED += "loader = torch.utils.data.DataLoader(rows, 8, True, collate_fn=list)\n"
EPOCHS = [
    case("three epochs", epochs("mixed(0)", "mixed(1)", "mixed(2)"), {}, None),
    case("epochs that share a step", epochs("mixed(0) + mixed(1)"), {}, None),
    case(
        "a short second epoch",
        epochs("mixed(0)", "mixed(1)[:30]"),
        {},
        ("failed", RECORDS, "unread"),
    ),
    case(
        "a short epoch in the middle",
        epochs("mixed(0)", "mixed(1)[:30]", "mixed(2)"),
        {},
        ("failed", RECORDS, "lost"),
    ),
    case(
        "a repeat in the second epoch",
        epochs("mixed(0)", "mixed(1)[:16] + mixed(1)"),
        {},
        ("failed", RECORDS, "repeated"),
    ),
    case("ends early", epochs("mixed(0)[:32]"), {}, ("failed", RECORDS, "unread")),
    case("ends early, as it is told to", epochs("mixed(0)[:32]"), {"steps": 4}, None),
    case(
        "a limit on a loader's steps",
        (STEPS, f"{LOADED}for step in islice(chain(loader, loader), 9):"),
        {},
        ("warned", RECORDS, "unread"),
    ),
    case(
        "one order",
        epochs("rows", "rows"),
        {},
        ("warned", "order-follows-seed", "same every epoch"),
    ),
    case("a held-out split", (*epochs("rows[10:]"), *evaluating("rows[:10]")), {}, None),
    case(
        "a split that is half evaluated",
        (*epochs("rows[20:]"), *evaluating("rows[:10]")),
        {},
        ("failed", RECORDS, "unread"),
    ),
    case(
        "evaluates what it trains",
        evaluating("rows[:4]"),
        {},
        ("warned", "evaluation-held-out", "overlap"),
    ),
    case("steps of the declared size", (), {"settings": {"rows_per_step": 8}}, None),
    case(
        "steps of twice that",
        (),
        {"settings": {"rows_per_step": 4}},
        ("failed", RECORDS, "step size"),
    ),
    case(
        "steps of half that",
        (),
        {"settings": {"rows_per_step": 16}},
        ("failed", RECORDS, "step size"),
    ),
]


@pytest.mark.parametrize(("edits", "options", "found"), EPOCHS)
def test_records(check, edits, options, found):
    report = check("small_lm", *edits, **options)
    assert findings(report) == {found} - {None}
    assert report.exit_code == (1 if found and found[0] == "failed" else 0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("rows[16:]", None),
        ("rows[16:] + rows[::-1]", None),
        ("rows", "repeated"),
        ("rows[32:]", "lost"),
    ],
)
def test_a_job_that_starts_from_anothers_weights_takes_what_was_left(tmp_path, rest, cause):
    load = (
        'saved = Path(os.environ["SEQCHECK_OUTPUT"], "model.pt")\n'
        "if saved.exists():\n    model.load_state_dict(torch.load(saved))\n"
        f"rows = {rest} if saved.exists() else rows[:16]\nfor start in"
    )
    save = "    model.zero_grad()\ntorch.save(model.state_dict(), saved)"
    script = edited("small_lm", tmp_path, "for start in", load, "    model.zero_grad()", save)
    once = f"{sys.executable} {script} {{model}} {{data}}"
    report = run(["sh", "-c", f"{once} && {once}"])
    afresh = ("warned", "resume-is-suffix", "optimizer state")
    assert findings(report) == {afresh, cause and ("failed", "resume-is-suffix", cause)} - {None}
    assert report.exit_code == bool(cause)


PAIRS = {"words": ["8"], "settings": {"format": "preference"}}
TEACHER = {"words": ["{teacher}"], "max_examples": 6}
PROMPTS = {"settings": {"format": "prompt", "records": 4}}
CENTRED = "advantages = rewards - rewards.mean()"
PACKED_ROLLOUTS = (
    "    logits = model(rows, rows != 0).logits[:, ids.shape[1] - 1 : -1]",
    "    real = rows != 0\n"
    "    places = (real.cumsum(1) - 1)[real][None]\n"
    "    flat = model(rows[real][None], position_ids=places, use_cache=False).logits[0]\n"
    "    logits = flat.new_zeros(*rows.shape, flat.shape[1]).index_put((real,), flat)\n"
    "    logits = logits[:, ids.shape[1] - 1 : -1]",
)
LOSSES = [
    case("pairs", "preference", (), PAIRS, None),
    case(
        "swaps its pairs", "preference", ("good - bad", "bad - good"), PAIRS, "preference reversed"
    ),
    case(
        "swaps a few",
        "preference",
        ("(good - bad)", "(good - bad) * (torch.arange(len(good)) % 7 - 0.5).sign()"),
        PAIRS,
        "preference reversed",
    ),
    case(
        "pairs with a neighbour",
        "preference",
        ("good - bad", "good - bad.roll(1)"),
        PAIRS,
        "mispaired",
    ),
    case("distils", "distillation", (), TEACHER, None),
    case(
        "divides by the padded width",
        "distillation",
        ("/ live.sum()", "/ live.numel()"),
        TEACHER,
        "divisor",
    ),
    case(
        "a mean of its rows' means",
        "distillation",
        ("each.sum() / live.sum()", "(each.sum(1) / live.sum(1)).mean()"),
        TEACHER,
        "divisor",
    ),
    case(
        "distils undeclared",
        "distillation",
        ("(1, 3))", "(1, 1))\nteacher.lm_head.weight.data *= 2"),
        {},
        "other loss",
    ),
    case("samples", "reinforce", (), PROMPTS, None),
    case("packs its rollouts", "reinforce", PACKED_ROLLOUTS, PROMPTS, None),
    case(
        "keeps the first advantages",
        "reinforce",
        (CENTRED, f"{CENTRED} if not number else advantages"),
        PROMPTS,
        "another's",
    ),
    case(
        "divides by the step's number",
        "reinforce",
        ("/ live.sum()", "/ live.sum() / (number + 1)"),
        PROMPTS,
        "rescaled",
    ),
]


@pytest.mark.parametrize(("loop", "edits", "options", "cause"), LOSSES)
def test_losses(check, loop, edits, options, cause):
    report = check(loop, *edits, **options)
    if cause:
        assert cause in {result.cause for result in report.failures}
    else:
        assert_clean(report)


@pytest.mark.long
def test_prompts_that_a_sampling_job_never_reaches_warn(check):
    report = check("reinforce", ".splitlines()", ".splitlines()[:2]", **PROMPTS)
    found = [(r.rule, r.status, r.message[:6]) for r in report.results if r.is_finding]
    assert found == [("dp-partition", "warned", "2 of 4")]


@pytest.mark.long
def test_a_student_that_is_its_own_teacher_does_not_pass(check):
    report = check("distillation", words=["{model}"], settings={"loss": "any"})
    assert (report.exit_code, ("gradient", "error") in gaps(report)) == (2, True)


@pytest.mark.long
def test_a_stream_with_no_end_token_is_said_to_have_none(check):
    stream = (
        'texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).open()]\n'
        'ids = tokenizer.encode(" ".join(texts)).ids\n'
        "blocks = torch.tensor(ids[: len(ids) // 17 * 17]).view(-1, 17)\n"
        "rows = [(block, F.pad(block[1:], (0, 1), value=-100)) for block in blocks]  # "
    )
    settings = {"format": "text", "cross_documents": True}
    report = check("small_lm", "rows = ", stream, settings=settings)
    assert findings(report) == {("failed", "one-terminator", "no end token")}


def test_a_pass_needs_every_link_that_no_flag_leaves_out(check):
    one_step = check("small_lm", settings={"records": 8})
    assert (one_step.verdict, gaps(one_step)) == ("INCOMPLETE", {("gradient", "error")})
    left_out = check("small_lm", steps=1)
    assert left_out.verdict == "PASSED"
    assert gaps(left_out) == {("records", "skipped"), ("gradient", "skipped")}
