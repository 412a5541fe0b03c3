"""Examples of any shape: three turns, a system prompt, a tool's result."""

from dataclasses import replace

import pytest
from verdicts import ROOT, finding

import seqcheck
from seqcheck import Case, Example, Policy, Report, Result
from seqcheck.core.case import Segment
from seqcheck.core.observation import Encoding
from seqcheck.core.spec import TargetSpec
from seqcheck.search.shrink import shrink
from seqcheck.trace.rows import text_rows, token_rows
from seqcheck.trace.source import Source

X = -100
TOOL_CALL = Example.of(
    Segment("system", 1, False),
    Segment("user", 1, False),
    Segment("assistant", 2, True),
    Segment("tool", 2, False),
    Segment("assistant", 1, True),
)


def source(example, kind="sft", **encoding):
    return Source(Case(examples=(example,), kind=kind), Encoding(**encoding), Policy())


@pytest.mark.parametrize(
    "example",
    [
        Example(),
        Example(completion=3, copies=2),
        Example(prompt=1, completion=2, rejected=3),
        Example(completion=1, second_prompt=1),
    ],
)
def test_the_keywords_are_a_short_form_of_segments(example):
    assert Example.of(*example.segments, copies=example.copies) == example
    assert replace(example, prompt=7).segments[0] == Segment("user", 7, False)


def test_only_the_trained_segments_have_labels():
    (row,) = token_rows(source(TOOL_CALL))
    assert row == {"input_ids": [16, 17, 18, 19, 20, 21, 22], "labels": [X, X, 18, 19, X, X, 22]}


def test_a_chat_has_a_header_for_each_message_and_an_end_token_for_each_answer():
    chat = source(TOOL_CALL, chat=True, eos_token_id=1, adds_eos=True)
    names = [chat.name_at(origin) for origin in range(len(chat.tokens))]
    assert " ".join(names) == "system a1 user a3 asst a5 a6 eos tool a9 a10 asst a12 eos"
    (row,) = text_rows(chat, split=False)
    assert [message["role"] for message in row["messages"]] == [s.role for s in TOOL_CALL.segments]


def test_both_sides_of_a_pair_share_all_that_precedes_the_last_answer():
    pair = Example.of(*TOOL_CALL.segments, Segment("rejected", 2, True))
    assert token_rows(source(pair, "preference")) == [
        {"prompt_ids": [16, 17, 18, 19, 20, 21], "chosen_ids": [22], "rejected_ids": [23, 24]}
    ]


def test_a_witness_of_segments_is_stored_and_replayed(cli):
    target = f"{ROOT}/tests/data/release-0.1.0/targets.py:masks_one_prompt"
    witness = Case(examples=(TOOL_CALL,))
    stored = Result(target=target, rule="supervision-exact", status="failed", witness=witness)
    Report(results=(stored,)).save("r.json")
    done = cli("replay", "r.json", "--target", target, "--json", "again.json")
    again = finding(Report.load("again.json"), "supervision-exact")
    assert (again.witness, again.message) == (witness, "a4 should be masked, and is a target.")
    assert "1 system + 1 user + 2 assistant (trained) + 2 tool" in done.output


def test_segments_shrink():
    def has_tool_output(case):
        return any(s.role == "tool" and s.length for row in case.examples for s in row.segments)

    small = shrink(Case(examples=(TOOL_CALL,) * 2), has_tool_output, TargetSpec(options=()), {})
    assert has_tool_output(small) and small.size == 1


@pytest.mark.parametrize(
    ("example", "says"),
    [
        ('"prompt": 1, "segments": [{"role": "user", "length": 1, "trained": false}]', "not both"),
        ('"segments": [{"role": "rejected", "length": 1, "trained": true}]', "comes last"),
        ('"segments": [{"role": "robot", "length": 1, "trained": true}]', "role"),
    ],
)
def test_a_bad_stored_example_is_refused(tmp_path, example, says):
    result = '"target": "a", "rule": "pure", "status": "failed", '
    result += f'"witness": {{"examples": [{{{example}}}]}}'
    (tmp_path / "r.json").write_text(f'{{"schema": 1, "results": [{{{result}}}]}}')
    with pytest.raises(seqcheck.CannotCheck, match=says):
        Report.load(tmp_path / "r.json")
