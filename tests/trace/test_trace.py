"""Seeded properties of the trace."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from seqcheck import Case, Example, Policy, strategies
from seqcheck.core.case import Segment
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.reference import collate_sft, pack
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.trace.rows import token_rows
from seqcheck.trace.run import Run
from seqcheck.trace.shards import surplus
from seqcheck.trace.source import Source

encodings = st.sampled_from(
    [{}, {"eos_token_id": 1}, {"eos_token_id": 1, "adds_eos": True, "bos": True, "chat": True}]
)


@st.composite
def collations(draw):
    case, pad = draw(strategies.cases()), draw(st.sampled_from([0, 1, 19]))
    encoding = Encoding(pad_ids=(pad,), **draw(encodings))
    cut = {
        "max_length": draw(st.none() | st.integers(1, 9)),
        "truncation_mode": draw(st.sampled_from(["keep_start", "keep_end"])),
    }
    rows = draw(st.permutations(token_rows(Source(case, encoding, Policy(**cut)))))
    layout = {
        "padding_free": draw(st.booleans()),
        "padding_side": draw(st.sampled_from(["left", "right"])),
    }
    return (
        case,
        Observation(policy=Policy(**cut), encoding=encoding),
        collate_sft(rows, pad_token_id=pad, **cut, **layout),
    )


def broken(case, seen, *batches):
    seen.collated = list(map(Snapshot.of, batches))
    verdicts = judge(Run(case, [seen]), all_rules())
    return {rule for rule, found in verdicts.items() if any(not v.warning for v in found)}


@given(collations())
def test_every_kept_token_is_traced_once_in_any_order_and_layout(collation):
    case, seen, batch = collation
    assert broken(case, seen, batch) == set()
    run = Run(case, [seen])
    (traced,) = run.final.batches
    assert run.final.seen.tolist() == run.source.kept.tolist()
    assert (run.source.tokens[traced.origin[traced.cells]] == traced.tokens[traced.cells]).all()


@settings(max_examples=400)
@given(strategies.cases(max_tokens=4), encodings, st.data())
def test_special_tokens_that_packing_strands_raise_no_alarm(case, encoding, data):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    pad, limit, wrapped = choose(1, 0), choose(2, 3, 4, 7), choose(False, True)
    overflow = choose("split", "cut")
    policy = Policy(
        max_length=limit,
        overflow=overflow,
        cross_documents=wrapped,
        drops_unsupervised=pad != 1 and choose(False, True),
        pad_to_multiple_of=choose(None, 4),
    )
    seen = Observation(policy=policy, encoding=Encoding(pad_ids=(pad,), **encoding))
    rows = token_rows(Source(case, seen.encoding, policy))
    bins = pack(
        data.draw(st.permutations(rows)),
        max_length=limit,
        overflow=overflow,
        strategy="wrapped" if wrapped else "best_fit",
    )
    bins, size = data.draw(st.permutations(bins)), choose(2, 1, 99)
    layout = {"padding_free": choose(True, False), "pad_to_multiple_of": policy.pad_to_multiple_of}
    # With no mask and no boundaries, a run of end tokens that are also padding is ambiguous.
    assume(not (pad == 1 and wrapped and layout["padding_free"]))
    batches = [
        collate_sft(bins[at : at + size], pad_token_id=pad, **layout)
        for at in range(0, len(bins), size)
    ]
    assert broken(case, seen, *batches) == set()


@given(collations(), st.sampled_from(["input_ids", "labels", "position_ids"]), st.data())
def test_changing_any_one_value_that_matters_breaks_a_rule(collation, key, data):
    case, seen, batch = collation
    matters = batch["input_ids"] >= 16
    matters &= batch["input_ids"] != 19
    matters[:, 0] &= key != "labels"  # A model drops each row's first label.
    assume(matters.any())
    cell = data.draw(st.sampled_from(np.flatnonzero(matters).tolist()))
    old = batch[key].flat[cell]
    new = data.draw(
        st.sampled_from(
            [-100, 16, 17, 500, batch["input_ids"].flat[cell]] if key == "labels" else [16, 17, 500]
        )
    )
    assume(new != old)
    batch[key].flat[cell] = new
    assert broken(case, seen, batch)


@given(*[st.lists(st.tuples(st.integers(0, 2), st.integers(-1, 1)), max_size=8)] * 2)
def test_surplus_is_multiset_difference(these, those):
    left = surplus(*(np.array(pairs, int).reshape(-1, 2).T for pairs in (these, those)))
    for pair in set(these):
        kept = sum(mark for mark, other in zip(left, these, strict=True) if other == pair)
        assert kept == max(these.count(pair) - those.count(pair), 0)


def test_a_repeated_row_of_headers_is_not_the_uncut_rest_of_its_neighbour():
    turns = Segment("system", 1, False), Segment("user", 0, False), Segment("assistant", 0, True)
    case = Case(examples=(Example(completion=1), Example.of(*turns)))
    encoding = Encoding(eos_token_id=1, adds_eos=True, chat=True)
    policy = Policy(max_length=2, dp_tail="repeat")
    source = Source(case, encoding, policy)
    first, second = (source.tokens[s.start : s.start + 2].tolist() for s in source.sequences)
    batch = {"input_ids": [first + second + first], "position_ids": [[0, 1] * 3]}
    seen = Observation(policy=policy, encoding=encoding, collated=[Snapshot.of(batch)])
    assert not Run(case, [seen]).final.seen[~source.kept].any()


def test_a_start_token_that_ends_a_row_of_a_stream_may_be_any_examples():
    case = Case(examples=(Example(prompt=1, completion=1),) * 3)
    encoding = Encoding(eos_token_id=1, adds_eos=True, bos=True, supervise="all")
    policy = Policy(cross_documents=True)
    first, _, last = Source(case, encoding, policy).tokens.reshape(3, -1).tolist()
    seen = Observation(policy=policy, encoding=encoding, is_excerpt=True)

    def rules(label):
        row = {"input_ids": [[*first, last[0]]], "shift_labels": [[*first[1:], last[0], label]]}
        row["position_ids"] = [[0, 1, 2, 3, 0]]
        return broken(case, seen, {name: np.array(grid) for name, grid in row.items()})

    assert "no-cross-document-target" not in rules(last[1])
    assert "no-cross-document-target" in rules(last[2])
