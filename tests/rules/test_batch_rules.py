"""Every convention passes with no configuration, and its wrong twin is caught."""

from functools import partial

import pytest
from batches import counts, cut, flat, joined, lengths, padded, pairs
from collators import TWINS
from verdicts import assert_clean, finding, rules

import seqcheck
from seqcheck import Case, Example, Policy
from seqcheck.core.observation import Encoding, Observation
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.targets.collator_calls import observe_call
from seqcheck.trace.rows import token_rows
from seqcheck.trace.run import Run
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

LOST_TO_TRUNCATION = ("has-supervision", "pairs-aligned")

# These searches shrink many failures, and take a third less time without a worker process.
check_here = partial(seqcheck.check, isolate=False)


@pytest.mark.parametrize("name", TWINS)
def test_a_correct_collator_raises_no_alarm(name):
    factory, rule, kind = TWINS[name]
    report = seqcheck.check(factory, kind=kind, max_examples=80)
    truncates = "length-bounded" in rules(report, "passed")
    assert_clean(report, may_warn=LOST_TO_TRUNCATION * truncates)
    assert rule in rules(report, "passed")


@pytest.mark.parametrize("name", TWINS)
def test_its_wrong_twin_is_caught(name):
    factory, rule, kind = TWINS[name]
    report = check_here(factory, kind=kind, settings={"wrong": True}, max_examples=80)
    assert rule in rules(report, "failed")


def drops(rows):
    return padded(
        [row for row in rows if len(row["labels"]) <= 4] or [{"input_ids": [], "labels": []}]
    )


def splits(rows):
    return padded(
        [
            cut([row], slice(at, at + 4))[0]
            for row in rows
            for at in range(0, len(row["labels"]) or 1, 4)
        ]
    )


def wraps(rows):
    stream = {key: [t for row in rows for t in row[key]] for key in ("input_ids", "labels")}
    return splits([stream])


def pre_shifts(rows):
    batch = padded(rows)
    return batch | {"labels": [[*row[1:], -100][: len(row)] for row in batch["labels"]]}


def starts_at_two(rows):
    return flat(rows) | {"position_ids": [counts(lengths(rows), 2)]}


def appends_two(rows):
    return padded([{key: [*row[key], 2] for key in ("input_ids", "labels")} for row in rows])


@pytest.mark.parametrize(
    ("collate", "known", "declared"),
    [
        (lambda rows: padded(cut(rows, slice(512))), {}, {"max_length": 512}),
        (
            lambda rows: padded(cut(rows, slice(-4, None))),
            {"max_length": 4},
            {"truncation_mode": "keep_end"},
        ),
        (drops, {"max_length": 4}, {"overflow": "drop"}),
        (splits, {"max_length": 4}, {"overflow": "split"}),
        (wraps, {"max_length": 4}, {"cross_documents": True}),
        (pre_shifts, {}, {"labels_shifted": True}),
        (starts_at_two, {}, {"first_position": 2}),
        (appends_two, {}, {"eos_token_id": 2}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_a_policy_fails_with_a_hint_until_it_is_declared(collate, known, declared):
    check = partial(check_here, collate, max_examples=60)
    ((name, value),) = declared.items()
    messages = " ".join(result.message for result in check(settings=known).failures)
    assert f"--set {name}={str(value).lower()}" in messages
    assert_clean(check(settings=known | declared), may_warn=["has-supervision"])


@pytest.mark.parametrize("obeyed", [True, False])
def test_a_padding_side_that_is_asked_for_must_be_kept(obeyed):
    def collate(rows, padding_side="right"):
        return padded(rows, left=obeyed and padding_side == "left")

    target = seqcheck.Target(collate, options={"padding_side": ["right", "left"]})
    report = seqcheck.check(target, max_examples=40)
    if obeyed:
        assert_clean(report)
    else:
        found = finding(report, "fields-aligned")
        assert found.trigger == {"padding_side": "left"}
        assert "padding on the right, and padding_side is left" in found.message


@pytest.mark.long
def test_what_only_warns():
    def adds_arrays(rows):
        return padded(
            [row | {"input_ids": row["input_ids"][:1] + row["input_ids"][1:]} for row in rows]
        )

    def next_fit(max_length):
        def collate(rows):
            bins = [[]]
            for row in cut(rows, slice(max_length)):
                if sum(lengths([*bins[-1], row])) > max_length:
                    bins.append([])
                bins[-1].append(row)
            made = [flat(rows) | {"position_ids": [counts(lengths(rows))]} for rows in bins]
            batch = padded([{key: value[0] for key, value in row.items()} for row in made])
            width = len(batch["labels"][0])
            return batch | {
                "position_ids": [(row["position_ids"][0] + [0] * width)[:width] for row in made]
            }

        return collate

    def needs_a_token(rows):
        return padded(rows) | {"last": [row["input_ids"][-1] for row in rows]}

    for collate, rule in (
        (adds_arrays, "container-irrelevant"),
        (next_fit, "packing-efficient"),
        (next_fit, "has-supervision"),
        (needs_a_token, "no-crash"),
    ):
        report = check_here(collate, max_examples=150)
        assert (report.exit_code, finding(report, rule).status) == (0, "warned")


def test_a_real_tokenizer_is_filled_in():
    import transformers

    report = seqcheck.check(
        lambda tokenizer: transformers.DataCollatorForSeq2Seq(tokenizer), max_examples=40
    )
    assert_clean(report)
    assert "pad-id-irrelevant" in rules(report, "passed")


def test_pairs_with_no_targets_leave_supervision_inconclusive():
    def collate(rows):
        ids = joined(rows, "chosen_ids")[0] + joined(rows, "rejected_ids")[0]
        return {key: value for key, value in pairs(ids, ids).items() if key != "completion_mask"}

    report = seqcheck.check(collate, kind="preference", max_examples=30)
    assert_clean(report)
    assert "supervision-exact" in rules(report, "inconclusive")


@pytest.mark.parametrize(
    ("collate", "says"),
    [
        (lambda rows: (len(rows), 1), "Keys seen: 0.*input_ids_key"),
        (
            lambda rows: {"n": len(rows), "text": "a"},
            "Keys seen: n, text.*--set input_ids_key=NAME",
        ),
        (
            lambda rows: {"input_ids": padded(rows)["input_ids"]},
            "Keys seen: input_ids.*--set labels_key=NAME",
        ),
        (lambda: 3, "returned 3"),
        (lambda rows: rows[0]["chosen_ids"], "pass --kind preference"),
        (lambda rows, vocabulary: rows, "--set vocabulary=VALUE"),
    ],
)
def test_what_cannot_be_read_says_what_to_do(collate, says):
    with pytest.raises(seqcheck.CannotCheck, match=says):
        seqcheck.check(collate)


def test_an_end_token_left_uncut_is_not_taken_for_another_example():
    def forgets_to_cut(rows, eos_token_id, max_length):
        batch = padded(rows)
        return {key: batch[key] for key in ("input_ids", "labels")}

    report = seqcheck.check(forgets_to_cut, settings={"max_length": 2}, max_examples=60)
    assert rules(report, "failed") == {"length-bounded", "truncation-per-example"}
    assert "packing-efficient" not in rules(report, "warned")


@pytest.mark.parametrize(
    ("pair", "max_length", "causes"),
    [
        (Example(prompt=1), 8, []),
        (Example(prompt=3, completion=1, rejected=1), 8, []),
        (Example(prompt=3, completion=1, rejected=1), 2, ["equal"]),
    ],
)
def test_equal_sides_are_blamed_on_the_cut_only_if_they_differed(pair, max_length, causes):
    def collate(rows):
        sides = [joined(rows, key, slice(max_length)) for key in ("chosen_ids", "rejected_ids")]
        return pairs(*(chosen + rejected for chosen, rejected in zip(*sides, strict=True)))

    case = Case(examples=(pair,), kind="preference")
    seen = observe_call(
        Observation(policy=Policy(max_length=max_length), encoding=Encoding(eos_token_id=EOS)),
        case,
        lambda: collate,
        lambda case: token_rows(Source(case, Encoding(eos_token_id=EOS), Policy()), None),
    )
    found = judge(Run(case, [seen]), all_rules())["pairs-aligned"]
    assert [violation.cause for violation in found] == causes
