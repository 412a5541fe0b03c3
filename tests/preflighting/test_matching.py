"""Rows are matched to records by their text, under any template, packing and cut."""

import random

import numpy as np
import pytest
import real_jobs
from hypothesis import given, settings
from hypothesis import strategies as st
from real_jobs import CUT, EMPTY, chats, named

from seqcheck.core.policy import Policy
from seqcheck.core.result import Result
from seqcheck.preflighting.command.batches import Reading, Segments
from seqcheck.preflighting.command.scan import CommandScan
from seqcheck.preflighting.command.seen_rows import SeenRows
from seqcheck.preflighting.matching.matcher import Matcher, columns_of
from seqcheck.preflighting.matching.messages import is_chat
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.trace.chats import endings_of, stop_ids

TOKENIZER = real_jobs.tokenizer()
BASE = Result(target="data", rule="no-crash", status="passed")
END = "<|im_end|>"
PLANTED = {
    ("truncation-per-example", "cut"): (CUT,),
    ("one-terminator", "no end token"): (CUT,),
    ("has-supervision", "empty answer"): (EMPTY,),
}


def encoded(*parts):
    """Each part is a text, and whether it is trained on."""
    pieces = [(TOKENIZER(text)["input_ids"], is_trained) for text, is_trained in parts]
    return [(token, token if on else -100) for ids, on in pieces for token in ids]


def chatml(record, trains=("assistant",), end=END):
    parts = []
    for message in record["messages"]:
        parts.append((f"<|im_start|>{message['role']}\n", False))
        parts.append((f"{message['content']}{end}\n", message["role"] in trains))
    return encoded(*parts)


def scanned(records, documents, per_row=1, marked=True):
    epoch = SeenRows(Segments(TOKENIZER), Segments(None), is_complete=True)
    documents = random.Random(0).sample(documents, len(documents))
    for first in range(0, len(documents), per_row):
        row = documents[first : first + per_row]
        ids, labels = np.array([cell for each in row for cell in each]).T[:, None]
        batch = {"input_ids": ids, "labels": labels}
        if marked:
            batch["position_ids"] = np.concatenate([np.arange(len(each)) for each in row])[None]
        epoch.training.add(Reading().grids(batch))
    spelling = Spelling(TOKENIZER)
    endings = endings_of(TOKENIZER, stop_ids(TOKENIZER))
    columns = columns_of(records, epoch.training.joined(), spelling)
    return CommandScan(Matcher(records, columns, spelling, endings.turn), epoch, endings)


def findings(records, documents, policy=None, **how):
    are_chats = any(map(is_chat, records[0].values()))
    return named(scanned(records, documents, **how).results(BASE, policy or Policy(), are_chats))


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(1, 5), st.booleans(), st.booleans())
def test_exactly_the_planted_records_are_named(seed, per_row, marked, trains_all):
    trains = ("assistant", "user", "system") if trains_all else ("assistant",)
    for planted in (False, True):
        records = chats(planted=planted, seed=seed)
        documents = [chatml(record, trains)[:256] for record in records]
        policy = Policy(cross_documents=not marked)
        found = findings(records, documents, policy, per_row=per_row, marked=marked)
        assert found == (PLANTED if planted else {})


@pytest.mark.parametrize("short", ["a", "No", "idea"])
def test_a_short_answer_is_not_looked_for_inside_a_later_one(short):
    records = chats(12)
    records[9]["messages"][1]["content"] = short
    records[9]["messages"][3]["content"] = "No idea."

    def last_answer_only(record):
        *earlier, last = record["messages"]
        return chatml({"messages": earlier}, ()) + chatml({"messages": [last]})

    assert findings(records, list(map(last_answer_only, records))) == {}


def test_dropped_and_repeated_records_are_told_from_copies_in_the_data():
    records = chats()
    records[9] = records[2]
    documents = [chatml(record) for record in records]
    documents[30] = documents[20]
    assert findings(records, documents) == {
        ("has-supervision", "no target"): (31,),
        ("dp-partition", "repeated"): (21,),
    }


def test_records_that_share_a_row_with_no_boundary_are_named():
    records = chats(5)
    found = findings(records, list(map(chatml, records)), per_row=4, marked=False)
    assert len(found["documents-isolated", "unmarked documents"]) == 4


def test_a_stream_that_is_cut_anywhere_cuts_no_record():
    generator = random.Random(1)
    records = [{"text": real_jobs.sentence(generator, generator.randint(9, 80))} for _ in range(50)]
    stream = [cell for record in records for cell in encoded((record["text"] + END, True))]
    rows = [stream[start : start + 256] for start in range(0, len(stream), 256)]
    assert not findings(records, rows, Policy(cross_documents=True), marked=False)
    records += [{"text": real_jobs.sentence(generator, 40)}, {"text": "Too short to find."}]
    scan = scanned(records, rows, marked=False)
    found = named(scan.results(BASE, Policy(cross_documents=True), False))
    assert (found, scan.summary().seen) == ({("has-supervision", "no target"): (51,)}, 51)


@pytest.mark.parametrize(("end", "cause"), [("", "no end token"), (END * 2, "two end tokens")])
def test_a_wrong_end_is_named(end, cause):
    records = chats()
    documents = [chatml(r, end=end if n == 3 else END) for n, r in enumerate(records, start=1)]
    assert findings(records, documents)["one-terminator", cause] == (3,)


def test_a_lost_message_is_not_taken_for_a_cut():
    records = chats()
    without = [{"messages": [m for m in r["messages"] if m["role"] != "system"]} for r in records]
    found = findings(records, list(map(chatml, without)))
    assert found["record-rendered", "text lost"] == tuple(range(7, 61, 7))
    assert ("truncation-per-example", "cut") not in found


def test_a_lost_tool_call_is_named():
    records = chats()
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    records[3]["messages"][-1] |= {"content": "", "tool_calls": [call]}
    found = findings(records, list(map(chatml, records)))
    assert found["record-rendered", "tool call lost"] == (4,)


def test_a_cut_at_the_start_is_told_from_one_at_the_end():
    records = chats()
    records[4]["messages"][0]["content"] = real_jobs.sentence(random.Random(0), 200)
    scan = scanned(records, [chatml(record)[-256:] for record in records])
    (cut,) = [r for r in scan.results(BASE, Policy(), True) if r.is_finding]
    assert cut.rows == (5,)
    assert "the start is cut off" in cut.message
    assert next(scan.views(4, "", 8)).spans[0].role == "cut"


def test_a_template_other_than_the_tokenizers_warns():
    records = [record for record in chats() if len(record["messages"]) == 2]
    documents = [
        encoded((f"Human: {ask['content']}{END}\nAssistant:", False), (say["content"] + END, True))
        for ask, say in (record["messages"] for record in records)
    ]
    (found,) = [
        r for r in scanned(records, documents).results(BASE, Policy(), True) if r.is_finding
    ]
    assert (found.rule, found.status) == ("prompt-is-prefix", "warned")
    assert "does not use the tokenizer's chat template" in found.message


@pytest.mark.parametrize("names", [("instruction", "output"), ("frage", "antwort")])
def test_columns_are_known_by_name_or_learnt_from_the_rows(names):
    pairs = [[m["content"] for m in r["messages"][-2:]] for r in chats(planted=True)]
    records = [
        {"source": f"crawl of the web {n}"} | dict(zip(names, pair, strict=True))
        for n, pair in enumerate(pairs)
    ]
    documents = [encoded((f"Q: {a}\nA:", False), (f" {b}{END}", True))[:256] for a, b in pairs]
    assert findings(records, documents) == PLANTED


def test_both_sides_of_a_pair_are_followed():
    pairs = [[m["content"] for m in r["messages"][-2:]] for r in chats(20)]
    records = [{"prompt": a, "chosen": b, "rejected": "No idea."} for a, b in pairs]
    records[5]["rejected"] = records[5]["chosen"]
    documents = [
        encoded((record["prompt"], False), (f" {record[side]}{END}", True))
        for record in records
        for side in ("chosen", "rejected")
    ]
    assert findings(records, documents) == {("pairs-aligned", "identical"): (6,)}


def test_a_job_that_trains_only_on_last_answers_says_so():
    records = chats()
    documents = [
        chatml({"messages": record["messages"][:-1]}, ())
        + chatml({"messages": record["messages"][-1:]})
        for record in records
    ]
    scan = scanned(records, documents)
    assert not named(scan.results(BASE, Policy(), True))
    assert "Only the last answer" in scan.summary().notes[0]


def test_trained_tokens_are_counted_by_role():
    records = chats()
    said = {"user": 0, "assistant": 0}
    for message in (m for record in records for m in record["messages"] if m["role"] in said):
        said[message["role"]] += len(TOKENIZER(message["content"])["input_ids"])
    summary = scanned(records, [chatml(record, said) for record in records]).summary()
    assert {role: summary.roles[role] for role in said} == said
    assert sum(summary.roles.values()) == summary.trained
    assert "learns to write the user's turns" in summary.role_shares
    assert "user" not in scanned(records, list(map(chatml, records))).summary().role_shares
