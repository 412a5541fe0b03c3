"""`seqcheck run` on plain training loops: correct ones, and twins that differ by a line."""

import pytest
from verdicts import assert_clean, finding, rules
from warm_loops import edited, run, use_forks

ON_TWO_RANKS = ("ddp", "all_reduce")
ALWAYS = {"shift-exactly-once", "supervision-exact", "tokens-conserved", "gradient-matches"}

QUICK = {
    "labels_in_model", "shifted_inputs", "padding_free", "block_mask", "own_gpt", "chunked_head",
    "one_by_one", "ddp", "all_reduce", "mean of means", "masks one too many", "no end token",
    "trains padding", "never clears", "no last step", "not shifted", "skips a row of each batch",
    "a mask beside packed positions", "trains across documents", "not causal", "counts on one rank",
    "never synchronises", "a seed for each rank",
}  # fmt: skip
"""The others are marked `long`."""


@pytest.fixture
def check(tmp_path, monkeypatch):
    use_forks(monkeypatch)

    def check(loop, *edits, words=(), **options):
        ranks = "2" if loop in ON_TWO_RANKS else "1"
        inputs = () if loop == "own_data" else ("{model}", "{data}")
        return run([ranks, edited(loop, tmp_path, *edits), *inputs, *words], **options)

    return check


def case(name, *values):
    marks = () if name in QUICK else pytest.mark.long
    return pytest.param(*values, id=name.replace(" ", "-"), marks=marks)


def correct(name, loop, *edits, **settings):
    return case(name, loop, edits, settings)


MEAN_OF_MEANS = (
    ", num_items_in_batch=count).loss.backward()",
    ").loss.div(len(window)).backward()",
)
TRUNCATED = ("padding=True, return", "padding=True, truncation=True, max_length=9, return")
TRAINS_PROMPTS = ("row[: len(prompt)]", "row[:1]")
SUMMED = ("parameter.grad /= seen", "pass")
SAVES_EVERY_RESULT = """
from torch.utils.checkpoint import create_selective_checkpoint_contexts as contexts
saving = {"use_reentrant": False, "context_fn": lambda: contexts(lambda *_, **__: True)}
model.gradient_checkpointing_enable(saving)
optimizer = """
CORRECT = [
    *(
        correct(loop, loop)
        for loop in (
            "labels_in_model", "shifted_inputs", "padding_free", "block_mask", "left_padded_chat",
            "own_gpt", "chunked_head", "one_by_one", "ddp", "all_reduce",
        )
    ),
    correct("declared mean of means", "labels_in_model", *MEAN_OF_MEANS, loss="batch_mean"),
    correct("declared truncation", "labels_in_model", *TRUNCATED, max_length=9),
    correct("declared prompts", "labels_in_model", *TRAINS_PROMPTS, supervise="all"),
    correct("declared sum", "shifted_inputs", *SUMMED, loss="sum"),
    correct("selective checkpointing", "labels_in_model", "optimizer = ", SAVES_EVERY_RESULT),
    correct("a start token", "labels_in_model", bos=True),
    correct("the sampler repeats a row", "ddp", records=49),
    correct("compiled", "own_gpt", "model = GPT()", "model = torch.compile(GPT(), fullgraph=True)"),
    correct(
        "a loss scaler", "padding_free",
        "for start in", 'scaler = torch.amp.GradScaler("cpu")\nfor start in',
        "loss.backward()", "scaler.scale(loss).backward()",
        "optimizer.step()", "scaler.step(optimizer)\n    scaler.update()",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("loop", "edits", "settings"), CORRECT)
def test_a_correct_loop_passes(check, loop, edits, settings):
    report = check(loop, *edits, settings=settings)
    assert_clean(report)
    assert rules(report, "passed") >= {*ALWAYS, "documents-isolated", "one-terminator"}
    assert not rules(report, "skipped")


def twin(name, loop, *edits, fails, also=()):
    return case(name, loop, edits, fails, {fails[0], *also})


WEIGHTS, TARGETS, ATTENTION = "gradient-matches", "supervision-exact", "documents-isolated"
TWINS = [
    twin("mean of means", "labels_in_model", *MEAN_OF_MEANS, fails=(WEIGHTS, "misweighted")),
    twin("trains prompts", "labels_in_model", *TRAINS_PROMPTS, fails=(TARGETS, "trained")),
    twin("masks one too many", "labels_in_model", ": len(prompt)]", ": len(prompt) + 1]",
         fails=(TARGETS, "not trained")),
    twin("no end token", "labels_in_model", " + tokenizer.eos_token", "",
         fails=("one-terminator", "no end token"), also=[TARGETS]),
    twin("trains padding", "labels_in_model", "mask == 0, -100", "mask < 0, -100",
         fails=("padding-unsupervised", "padding is a target")),
    twin("counts padding", "labels_in_model", '(batch["labels"] != -100).sum()',
         'batch["labels"].numel()', fails=(WEIGHTS, "rescaled")),
    twin("divides twice", "labels_in_model", ".loss.backward()", ".loss.div(2).backward()",
         fails=(WEIGHTS, "rescaled")),
    twin("never clears", "labels_in_model", "optimizer.zero_grad()", "",
         fails=(WEIGHTS, "not cleared")),
    twin("clears too often", "labels_in_model", "        model(**", "        model.zero_grad()\n"
         "        model(**", fails=(WEIGHTS, "dropped")),
    twin("clips each micro-batch", "labels_in_model", "    torch.nn.utils",
         "        torch.nn.utils", fails=(WEIGHTS, "misweighted")),
    twin("undeclared truncation", "labels_in_model", *TRUNCATED,
         fails=("tokens-conserved", "lost"), also=["one-terminator", TARGETS]),
    twin("hides the prompt", "labels_in_model", '"labels": labels}',
         '"labels": labels, "attention_mask": (labels != -100).long()}',
         fails=(ATTENTION, "blind")),
    twin("no last step", "shifted_inputs", " or number == len(starts)", "",
         fails=(WEIGHTS, "never applied")),
    twin("masks the end token as padding", "shifted_inputs", "    logits =",
         "    y[y == eos] = -1\n    logits =", fails=("one-terminator", "masked"), also=[TARGETS]),
    twin("not shifted", "shifted_inputs", "labels[1:]", "labels[:-1]",
         fails=("shift-exactly-once", "wrong target"), also=[TARGETS, "one-terminator"]),
    twin("skips a row of each batch", "shifted_inputs", "start + 8]", "start + 7]",
         fails=("dp-partition", "lost")),
    twin("batches overlap", "shifted_inputs", "start + 8]", "start + 9]",
         fails=("dp-partition", "repeated")),
    twin("a mask beside packed positions", "padding_free", "use_cache=False",
         "attention_mask=torch.ones_like(ids[None])", fails=(ATTENTION, "leak")),
    twin("positions run on", "padding_free", "range(len(prompt) + len(answer))",
         "range(len(positions), len(ids))", fails=("positions-correct", "wrong position"),
         also=[ATTENTION]),
    twin("trains across documents", "padding_free", "[False] * len(prompt)",
         "[True] + [False] * (len(prompt) - 1)", fails=("no-cross-document-target", "crosses")),
    twin("sees the next token", "block_mask", ".tril()", ".tril(1)", fails=(ATTENTION, "future")),
    twin("sees the last end token", "block_mask", "document[:, None])",
         "document.roll(-1, 1)[:, None])", fails=(ATTENTION, "leak")),
    twin("attends to left padding", "left_padded_chat",
         "attention_mask=mask, position_ids=positions, ", "", fails=(ATTENTION, "padding")),
    twin("shifted twice", "left_padded_chat", "labels=labels", "labels=labels.roll(-1, 1)",
         fails=("shift-exactly-once", "wrong target"),
         also=[TARGETS, "one-terminator"]),
    twin("mean of examples", "own_gpt", ".sum() / weights.sum())",
         ".sum(1) / weights.sum(1)).mean()", fails=(WEIGHTS, "misweighted")),
    twin("not causal", "own_gpt", ", nn.Transformer.generate_square_subsequent_mask(ids.shape[1])",
         "", fails=(ATTENTION, "future")),
    twin("mean of chunks", "chunked_head", ', reduction="sum") / live.sum()', ").nan_to_num() / 4",
         fails=(WEIGHTS, "misweighted")),
    twin("keeps the last gradient", "one_by_one", "total + each", "each",
         fails=(WEIGHTS, "dropped")),
    twin("counts on one rank", "ddp", "dist.all_reduce(count)", "count *= 2",
         fails=(WEIGHTS, "misweighted")),
    twin("averages twice", "ddp", " * dist.get_world_size()", "", fails=(WEIGHTS, "rescaled")),
    twin("never synchronises", "ddp", "batch is window[-1]", "False",
         fails=(WEIGHTS, "not synchronised")),
    twin("no sampler", "ddp", "DistributedSampler(rows, seed=0)", "None",
         fails=("dp-partition", "repeated")),
    twin("a seed for each rank", "ddp", "seed=0", "seed=dist.get_rank()",
         fails=("dp-partition", "repeated")),
    twin("sharded twice", "ddp", "DistributedSampler(rows, seed=0)",
         "list(DistributedSampler(rows, seed=0))[dist.get_rank() :: 2][:12]",
         fails=("dp-partition", "lost")),
    twin("leaves out the norms", "all_reduce", "dist.all_reduce(parameter.grad)",
         "parameter.ndim > 1 and dist.all_reduce(parameter.grad)",
         fails=(WEIGHTS, "not synchronised")),
    twin("broadcasts one rank's gradient", "all_reduce", "dist.all_reduce(parameter.grad)",
         "dist.broadcast(parameter.grad, 0)", fails=(WEIGHTS, "dropped")),
]  # fmt: skip


@pytest.mark.parametrize(("loop", "edits", "fault", "failed"), TWINS)
def test_a_wrong_twin_fails_the_rule_that_it_breaks(check, loop, edits, fault, failed):
    report = check(loop, *edits)
    assert fault in {(result.rule, result.cause) for result in report.failures}
    assert rules(report, "failed") == failed


def test_a_failure_shows_the_token(check):
    result = finding(check("labels_in_model", *TRAINS_PROMPTS), TARGETS)
    lines = {line.label: line for line in result.table}
    (column,) = lines["expected"].marks
    assert lines["predicts"].cells[column] == lines["token"].cells[column + 1]
    assert lines["expected"].cells[column] == "-"
    assert "--set supervise=all" in result.message


@pytest.mark.long
@pytest.mark.parametrize(
    ("edits", "found"),
    [
        (SUMMED, ("failed", "summed")),
        (("0, len(rows), 8", "0, len(rows) - 7, 8"), ("warned", "tail lost")),
    ],
)
def test_what_may_be_meant_says_how_to_declare_it(check, edits, found):
    (result,) = (r for r in check("shifted_inputs", *edits).results if r.is_finding)
    assert (result.status, result.cause) == found
    assert "declare it: --set" in result.message


def test_a_loop_with_its_own_data_gets_the_rules_that_need_no_records(check):
    report = check("own_data")
    assert_clean(report)
    assert rules(report, "passed") >= {"shift-exactly-once", WEIGHTS}
    assert "tokens-conserved" in rules(report, "inconclusive")
    assert rules(check("own_data", "chunk[1:]", "chunk[:-1]"), "failed") == {"shift-exactly-once"}


@pytest.mark.long
def test_a_few_wrong_labels_in_own_data_are_not_excused(check):
    some = "chunk[:-1], torch.cat([chunk[:3], chunk[4:]])"
    report = check("own_data", "chunk[:-1], chunk[1:]", some)
    assert rules(report, "failed") == {"shift-exactly-once"}


def test_a_loss_that_is_no_cross_entropy_fails_undeclared(check):
    report = check("padding_free", "-logps.gather(1, ids[1:][trained, None])", "logps.square()")
    assert [result.cause for result in report.failures] == ["other loss"]
    (unread,) = (r for r in report.results if r.rule == TARGETS and not r.link)
    assert unread.status == "inconclusive"
    assert "not that of a cross-entropy" in unread.message


@pytest.mark.long
def test_weights_that_follow_the_model_are_not_judged(check):
    focal = ("-logps.gather(", "-(logps * logps.exp().detach()).gather(")
    assert finding(check("padding_free", *focal), WEIGHTS).cause == "own weights"
    report = check("padding_free", *focal, settings={"loss": "any"})
    assert_clean(report)
    assert WEIGHTS in rules(report, "inconclusive")
    assert TARGETS in rules(report, "passed")


SPLIT = {"words": ["{size}"], "vary": {"size": [8, 3]}, "settings": {"format": "preference"}}


@pytest.mark.long
def test_an_unknown_loss_is_compared_with_itself(check):
    report = check("preference", **SPLIT)
    assert_clean(report)
    assert rules(report, "passed") >= {"split-irrelevant", TARGETS}
    wrong = check("preference", "losses.sum() / len(step)", "losses.mean() / len(parts)", **SPLIT)
    assert rules(wrong, "failed") == {"split-irrelevant"}


@pytest.mark.long
def test_runs_that_shuffle_differently_are_compared_on_one_step(check):
    edits = ("manual_seed(0)", "manual_seed(size := int(sys.argv[3]))", "size=8", "size=size")
    edits += ("batches, 2", "batches, 8 // size")
    split = {"words": ["{size}"], "vary": {"size": [8, 4]}}
    assert "split-irrelevant" in rules(check("labels_in_model", *edits, **split), "passed")


@pytest.mark.long
def test_runs_with_dropout_are_not_compared(check):
    edits = ("model = GPT()", "model = GPT()\ntorch.manual_seed(int(sys.argv[3]))")
    report = check("own_gpt", *edits, words=["{seed}"], vary={"seed": [1, 2]})
    (result,) = (result for result in report.results if result.rule == "split-irrelevant")
    assert result.status == "inconclusive"
    assert "dropout" in result.message


@pytest.mark.long
@pytest.mark.parametrize("loop", [each.values[0] for each in CORRECT if not any(each.values[1:])])
def test_a_correct_loop_passes_its_search(check, loop):
    report = check(loop, max_examples=12)
    report.raise_for_failures()
    assert {r.cause for r in report.results if r.is_finding} <= {"inner start token"}
