"""The data pass, through real trainers: what it counts, and which records it names."""

import os
import random

import datasets
import pytest
import torch
import transformers
import trl
from jobs import chat, data_pass, flagged, split, words
from verdicts import rules

import seqcheck
from seqcheck import Layout
from seqcheck.preflighting.data.views import batch_index
from seqcheck.tiny.models import VOCABULARY, tiny_config, tiny_model, tiny_tokenizer

X, EOS = -100, 1
NO_TARGET, CUT = ("has-supervision", "no target"), ("truncation-per-example", "cut")
NO_END = ("one-terminator", "no end token")
# With max_length=8 and the end token: two fit, one is cut, two have no room for a target.
MIXED = [split(2, 2), split(9, 1), split(3, 4), split(4, 6), split(8, 2)]
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}


@pytest.mark.parametrize(
    ("config", "found", "trained", "cut"),
    [
        ({}, {NO_TARGET: (2, 5), CUT: (4,), NO_END: (4,)}, 12, 25),
        ({"packing": True}, {NO_TARGET: (2, 5), CUT: (4,), NO_END: (4,)}, 12, 9),
        ({"truncation_mode": "keep_end"}, {CUT: (2, 4, 5)}, 20, 9),
        ({"packing": True, "packing_strategy": "bfd_split"}, {}, 18, 0),
        ({"max_length": None, "padding_free": True}, {}, 20, 0),
        ({"max_length": 11, "packing": True, "packing_strategy": "wrapped"}, {}, 17, 0),
    ],
    ids=str,
)
def test_every_token_is_accounted_for(tmp_path, config, found, trained, cut):
    report = data_pass(tmp_path, MIXED, **{"max_length": 8} | config)
    assert flagged(report) == found and report.exit_code == 0
    assert (report.data.tokens, report.data.trained, report.data.cut) == (46, trained, cut)
    assert report.data.context == 46 - trained - cut


def test_the_summary_the_views_and_a_suggestion_that_works(tmp_path):
    report = data_pass(tmp_path, MIXED, max_length=8, options={"rows": [4, 2], "keep_text": True})
    data = report.data
    assert (data.records, data.batches, data.padding) == (5, 1, 3)
    assert (data.largest_batch.width, data.largest_batch.records) == (8, (1, 3, 4))
    assert {(b.least, b.most): b.sequences for b in data.lengths if b.sequences} == {
        (5, 5): 1,
        (8, 8): 1,
        (9, 16): 3,
    }
    assert [[(span.role, span.tokens) for span in view.spans] for view in data.views] == [
        [("context", 4), ("trained", 4), ("cut", 3)],
        [("cut", 11)],
    ]
    assert data.views[0].spans[2].text == "t104; t105; <eos>"
    assert "2 of 5 records (40.0%)" in report.results[0].message
    (suggestion,) = data.suggestions
    assert flagged(data_pass(tmp_path, MIXED, **suggestion.changes)) == {}
    report.save(tmp_path / "report.json")
    assert seqcheck.Report.load(tmp_path / "report.json") == report


@pytest.mark.parametrize(("idle", "code"), [(50, 0), (51, 1), (99, 1)])
def test_a_job_in_which_most_records_train_nothing_fails(tmp_path, idle, code):
    report = data_pass(tmp_path, [split(9, 1)] * idle + [split(2, 2)] * (100 - idle), max_length=8)
    assert (report.exit_code, flagged(report)) == (code, {NO_TARGET: tuple(range(1, idle + 1))})
    assert [s.changes for s in report.data.suggestions] == [{"max_length": 64}]


PAIR = {"prompt": words(1), "chosen": words(1, 50), "rejected": words(1, 60)}


@pytest.mark.parametrize(
    "records",
    [
        [split(2, 2), split(2, 0), split(9, 1)],
        [PAIR, PAIR | {"rejected": PAIR["chosen"]}, PAIR | {"prompt": words(9)}],
    ],
    ids=["empty answers", "equal sides"],
)
def test_the_ways_of_teaching_nothing_add_up(tmp_path, records):
    report = data_pass(tmp_path, records, max_length=8)
    assert sorted(failure.rows for failure in report.failures) == [(2,), (3,)]


@pytest.mark.parametrize("record", [chat(1, 0, 1, 1), PAIR | {"rejected": ""}])
def test_a_record_with_one_empty_answer_of_two_teaches_something(tmp_path, record):
    report = data_pass(tmp_path, [record] * 2)
    assert report.exit_code == 0 and ("has-supervision", "empty answer") in flagged(report)


def test_records_are_named_across_map_batches_shuffling_and_workers(tmp_path):
    records = [split(9 if n in (1, 1000, 1001, 1100) else 2, 1) for n in range(1, 1101)]
    config = {"shuffle_dataset": True, "dataset_num_proc": 2, "dataloader_drop_last": True}
    report = data_pass(tmp_path, records, max_length=8, per_device_train_batch_size=64, **config)
    assert flagged(report) == {NO_TARGET: (1, 1000, 1001, 1100)}


def test_a_chat_that_is_cut_after_an_earlier_turn_has_lost_its_end(tmp_path):
    records = [chat(1, 1), chat(1, 1, 1, 3), chat(7, 1)]
    report = data_pass(tmp_path, records, max_length=6, assistant_only_loss=True)
    assert flagged(report) == {NO_TARGET: (3,), CUT: (2,), NO_END: (2,)}


def test_pairs(tmp_path):
    def pair(prompt, chosen, rejected):
        return {"prompt": words(prompt), "chosen": chosen, "rejected": rejected}

    start = words(4, 100)
    records = [pair(2, " t50;", " t51;"), pair(2, f"{start} t50;", f"{start} t51;")]
    records += [pair(6, " t50;", " t51;"), pair(1, " t50;", " t50;")]
    report = data_pass(tmp_path, records, max_length=6, options={"rows": [2]})
    assert flagged(report) == {
        NO_TARGET: (3,),
        CUT: (2,),
        NO_END: (2,),
        ("pairs-aligned", "equal"): (2,),
        ("pairs-aligned", "identical"): (4,),
    }
    assert [view.title for view in report.data.views] == ["Record 2, chosen", "Record 2, rejected"]
    assert (report.data.trained, report.data.cut) == (16, 20)


SOUND = {"input_ids": [20, 21, EOS]}


@pytest.mark.parametrize(
    ("records", "found"),
    [
        ([SOUND, {"input_ids": [20, EOS, 0, 0]}], ("padding-unsupervised", "padded records")),
        ([SOUND, {"input_ids": [0, 0, 20, EOS]}], ("padding-unsupervised", "padded records")),
        (
            [SOUND | {"attention_mask": [1, 1, 1]}, SOUND | {"attention_mask": [1, 1, 0]}],
            ("padding-unsupervised", "padded records"),
        ),
        (
            [SOUND | {"completion_mask": [0, 1, 1]}, SOUND | {"completion_mask": [0, 0, 1]}],
            ("supervision-exact", "mask ignored"),
        ),
        ([SOUND, {"input_ids": [20, 21]}], NO_END),
        ([SOUND | {"labels": [X, 21, EOS]}, SOUND | {"labels": [X, 21, X]}], NO_END),
        ([SOUND, {"input_ids": [20, EOS, EOS]}], ("one-terminator", "two end tokens")),
        ([SOUND, {"input_ids": []}], NO_TARGET),
        ([SOUND | {"labels": [X, X, EOS]}, SOUND | {"labels": [20, X, X]}], NO_TARGET),
        (
            [SOUND | {"labels": [20, 21, EOS]}, SOUND | {"labels": [20, 22, EOS]}],
            ("shift-exactly-once", "wrong target"),
        ),
        (
            [{"text": words(2)}, {"text": f"<bos>{words(2)}"}],
            ("tokens-conserved", "two start tokens"),
        ),
    ],
)
def test_a_hazard_is_found_in_the_second_record_alone(tmp_path, records, found):
    report = data_pass(tmp_path, records, options={"tokenizer": tiny_tokenizer(bos=True)})
    assert flagged(report) == {found: (2,)}
    changes = [suggestion.changes for suggestion in report.data.suggestions]
    assert changes == [{"completion_only_loss": True}] * ("mask ignored" in found)


def test_a_record_that_the_template_refuses_is_named(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += (
        "{% if messages | length > 2 %}{{ raise_exception('No.') }}{% endif %}"
    )
    records = [chat(1, 1)] * 5 + [chat(1, 1, 1, 1)] + [chat(1, 1)] * 3
    (failure,) = data_pass(tmp_path, records, options={"tokenizer": tokenizer}).failures
    assert failure.rows == (6,) and "record 6" in failure.message and "No." in failure.message


def test_a_config_that_the_trainer_refuses_fails_with_a_change_that_passes(tmp_path):
    report = data_pass(tmp_path, MIXED, assistant_only_loss=True)
    assert report.exit_code == 1 and "not conversational" in report.failures[0].message
    assert [s.changes for s in report.data.suggestions] == [{"assistant_only_loss": False}]


@pytest.mark.parametrize(("remove", "says"), [(True, "its loader"), (False, "collator crashes")])
def test_text_that_is_never_tokenised_fails_as_a_crash_alone(tmp_path, remove, says):
    config = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": remove}
    (failure,) = [r for r in data_pass(tmp_path, MIXED, **config).results if r.is_finding]
    assert failure.rule == "no-crash" and says in failure.message


def test_nothing_is_suggested_that_the_model_cannot_take(tmp_path):
    tiny_config(max_position_embeddings=10).save_pretrained(tmp_path / "model")
    records = [SOUND, {"input_ids": [20] * 30}, {"input_ids": [VOCABULARY, EOS]}]
    report = data_pass(tmp_path, records, max_length=8, model_name_or_path="model")
    assert flagged(report)["fields-aligned", "unknown id"] == (3,) and CUT in flagged(report)
    assert report.data.suggestions == ()


def test_a_packer_that_loses_tokens_is_caught(tmp_path, monkeypatch):
    pack = trl.trainer.sft_trainer.pack_dataset
    monkeypatch.setattr(
        trl.trainer.sft_trainer, "pack_dataset", lambda *args: pack(*args).select([0, 0])
    )
    report = data_pass(tmp_path, MIXED, max_length=12, packing=True)
    assert rules(report, "failed") == {"tokens-conserved"}


def test_widths_are_held_to_the_full_layout(tmp_path):
    (tmp_path / "sp.yaml").write_text(
        "distributed_type: DEEPSPEED\nparallelism_config: {parallelism_config_sp_size: 8}"
    )
    options = {"accelerate": tmp_path / "sp.yaml"}
    report = data_pass(tmp_path, MIXED, pad_to_multiple_of=4, options=options)
    assert rules(report, "failed") == {"length-divisible"}
    assert [s.changes for s in report.data.suggestions] == [{"pad_to_multiple_of": 8}]
    options |= {"batches": [1], "rank": 7}
    views = data_pass(tmp_path, MIXED * 4, pad_to_multiple_of=8, options=options).data.views
    assert [[(s.role, s.tokens) for s in view.spans] for view in views] == [[("padding", 2)]] * 8


def sft_trainer(folder, records, **config):
    return trl.SFTTrainer(
        tiny_model(),
        trl.SFTConfig(folder, **ON_CPU, **config),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tiny_tokenizer(),
    )


def test_the_batches_shown_are_those_that_training_sees(tmp_path):
    records = [{"text": words(3, 20 + n)} for n in range(12)]
    config = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "seed": 7}
    views = data_pass(tmp_path, records, options={"batches": range(1, 7)}, **config).data.views
    trainer, firsts = sft_trainer(tmp_path, records, **config), []
    trainer.model.register_forward_pre_hook(
        lambda _, __, given: firsts.extend(given["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    trainer.train()
    assert [view.spans[0].text for view in views] == [f"t{first};" for first in firsts]
    assert firsts != sorted(firsts)


def test_batches_are_dealt_to_replicas_and_within_a_ulysses_group():
    def dealt(layout, rank):
        return [batch_index(layout, number, rank) for number in (1, 2, 3)]

    assert dealt(Layout(dp=2, tp=2), 3) == [1, 3, 5]
    assert dealt(Layout(dp=2, sp=2), 3) == [2, 3, 6]


@pytest.mark.parametrize("packing", [False, True])
def test_a_built_trainer_is_read_and_left_as_it_was(tmp_path, packing):
    def state():
        shared = dict(trainer.accelerator.state._shared_state)
        randomness = (torch.get_rng_state().tolist(), random.getstate())
        return shared, randomness, dict(os.environ), trainer.train_dataset, trainer.args.max_length

    trainer = sft_trainer(tmp_path, MIXED, max_length=8, packing=packing)
    before = state()
    with_data = seqcheck.preflight(trainer, data=datasets.Dataset.from_list(MIXED), data_only=True)
    without = seqcheck.preflight(trainer, data_only=True)
    data_pass(tmp_path, MIXED)
    assert state() == before
    assert flagged(with_data) == {NO_TARGET: (2, 5), CUT: (4,), NO_END: (4,)}
    assert without.data.trained == with_data.data.trained == 12
    assert any("data=" in line for line in without.data.unchecked)


@pytest.mark.parametrize("pad", [0, EOS])
def test_a_collator_that_masks_every_end_token(tmp_path, pad):
    tokenizer = tiny_tokenizer(pad_token_id=pad)
    trainer = transformers.Trainer(
        tiny_model(),
        transformers.TrainingArguments(tmp_path, **ON_CPU),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [SOUND, {"input_ids": [20, 21, 22, EOS]}],
        processing_class=tokenizer,
    )
    report = seqcheck.preflight(trainer, data_only=True)
    assert flagged(report) == ({NO_END: (1, 2)} if pad else {})
