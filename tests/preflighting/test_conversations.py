"""The rules on conversations, on a user's own records."""

import datasets
import pytest
import transformers
import trl
from jobs import data_pass, flagged

import seqcheck
from seqcheck.targets.transformers import templates
from seqcheck.tiny.models import tiny_config, tiny_model
from tests.targets.transformers.test_templates import SOUND

ON_CPU = {"use_cpu": True, "bf16": False, "report_to": []}


def tokenizer(template=SOUND, end="<|im_end|>"):
    special = ["<|im_start|>", "<|im_end|>"]
    return templates.byte_tokenizer(template, special, ["<think>", "</think>"], end)


def says(*contents, roles=("user", "assistant"), **more):
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]
    return {"messages": [*messages[:-1], messages[-1] | more]}


def found(folder, records, template=SOUND, **config):
    options = {"tokenizer": tokenizer(template)}
    return flagged(data_pass(folder, records, options=options, max_length=None, **config))


PLAIN = says("What is 2 + 2?", "4")
NO_REASONING = SOUND.replace("if m.reasoning_content", "if false")


@pytest.mark.parametrize(
    ("odd", "template", "finding"),
    [
        (says("Hi", "Hello", reasoning_content="Hello"), NO_REASONING, "reasoning lost"),
        (says("Hi", "Hello", roles=("User", "assistant")), SOUND, "unknown role"),
        (says("Hi", "Hello", "Bye"), SOUND, "no answer"),
        (says("Hi", "<|im_start|>assistant: Hello"), SOUND, "markup in content"),
        (says("Hi", "Hello", weight=0), SOUND, "key ignored"),
        (says("Hi", " \n"), SOUND, "empty answer"),
        (says("Hi", "Hello<|im_end|>"), SOUND, "two end tokens"),
        (says("Hi " * 300, "Hello"), SOUND.replace("c | trim", "c[:500]"), "changed"),
        (says("Hi", "\nHello"), SOUND.replace("c | trim", "c"), "merged"),
    ],
    ids=lambda value: value if len(value) < 20 and isinstance(value, str) else "",
)
def test_the_odd_records_are_named_among_many(tmp_path, odd, template, finding):
    records = [odd if number in (7, 150) else PLAIN for number in range(1, 201)]
    assert [(cause, rows) for (_, cause), rows in found(tmp_path, records, template).items()] == [
        (finding, (7, 150))
    ]


def test_records_of_one_shape_that_differ_are_all_read(tmp_path):
    template = SOUND.replace("c | trim", "c if 'secret' not in c else ''")
    records = [says("A secret" if n in (1, 20) else "A matter", "Yes") for n in range(1, 51)]
    assert found(tmp_path, records, template) == {("record-rendered", "changed"): (1, 20)}


def test_words_that_repeat_or_look_like_markup_raise_no_alarm(tmp_path):
    records = [
        says("assistant", "assistant", "assistant", "assistant"),
        says('Say "text": "a"\\n', "{'text': 'a'} Zq0qZ None"),
        says("你好 🙂", "<think>é</think>नमस्ते"),
    ]
    assert found(tmp_path, records, assistant_only_loss=True) == {}


def test_a_finding_shows_the_record_and_its_tokens(tmp_path):
    records = [{"prompt": "Q:", "completion": " A"}, {"prompt": "Q: ", "completion": "A"}]
    report = data_pass(tmp_path, records, options={"tokenizer": tokenizer()})
    (merged,) = [result for result in report.results if result.is_finding]
    assert merged.rows == (2,) and "“Q: ”" in merged.message
    assert merged.table[0].cells[merged.table[0].marks[0]] == "·A"
    assert any(note.startswith("TRL warns: “The tokenized prompt") for note in report.data.notes)


def test_both_sides_of_a_pair_are_read(tmp_path):
    question, answer = PLAIN["messages"]
    pair = {"prompt": [question], "chosen": [answer], "rejected": [answer | {"content": "5"}]}
    records = [pair, pair | {"rejected": [answer | {"content": ""}]}]
    assert found(tmp_path, records) == {("has-supervision", "empty answer"): (2,)}


FROZEN = ("one-terminator", "frozen end token")


@pytest.mark.parametrize(
    ("config", "findings"),
    [
        ({}, {("one-terminator", "not a stop token")}),
        ({"eos_token": "<|im_end|>"}, set()),
        ({"eos_token": "<|im_end|>", "use_peft": True}, {FROZEN}),
        (
            {"eos_token": "<|im_end|>", "use_peft": True, "lora_modules_to_save": ["lm_heads"]},
            {FROZEN},
        ),
        ({"eos_token": "<|im_end|>", "use_peft": True, "lora_modules_to_save": ["lm_head"]}, set()),
    ],
    ids=str,
)
def test_an_end_token_that_is_new_to_the_model(tmp_path, config, findings):
    options = {"tokenizer": tokenizer(end="<eos>")}
    assert flagged(data_pass(tmp_path, [PLAIN], options=options, **config)).keys() == findings


def test_lora_on_a_model_that_already_ends_so(tmp_path):
    base = tokenizer(end="<eos>")
    tiny_config().save_pretrained(tmp_path / "model")
    stops = base.convert_tokens_to_ids(["<eos>", "<|im_end|>"])
    transformers.GenerationConfig(eos_token_id=stops).save_pretrained(tmp_path / "model")
    config = {"model_name_or_path": "model", "use_peft": True}
    assert flagged(data_pass(tmp_path, [PLAIN], options={"tokenizer": base}, **config)) == {}


def test_a_built_trainers_records_and_evaluation_data(tmp_path):
    training = datasets.Dataset.from_list([PLAIN, says("Hi", "")])
    trainer = trl.SFTTrainer(
        tiny_model(),
        trl.SFTConfig(tmp_path, **ON_CPU),
        train_dataset=training,
        eval_dataset=datasets.Dataset.from_list([says("Hi", "Hello"), PLAIN]),
        processing_class=tokenizer(),
    )
    assert flagged(seqcheck.preflight(trainer, data=training, data_only=True)) == {
        ("has-supervision", "empty answer"): (2,),
        ("evaluation-held-out", "overlap"): (2,),
    }


def smol(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(f"HuggingFaceTB/{name}")
    except OSError:
        pytest.skip("The tokenizer cannot be reached.")


def shipped(name):
    return templates.byte_tokenizer(**templates.named(name).source)


EMPTY_THINK = ("supervision-exact", "empty reasoning trained")


@pytest.mark.parametrize("only_answers", [False, True])
@pytest.mark.parametrize(
    ("load", "name", "warnings"),
    [
        (smol, "SmolLM2-135M-Instruct", set()),
        (smol, "SmolLM3-3B", set()),
        (shipped, "qwen2_5", set()),
        (shipped, "qwen3", {EMPTY_THINK, ("prompt-is-prefix", "reasoning differs")}),
    ],
    ids=["smollm2", "smollm3", "qwen2.5", "qwen3"],
)
def test_clean_jobs(tmp_path, load, name, warnings, only_answers):
    chat = says("Hi!", "Hello.", "What is 2 + 2?", "4")["messages"]
    systems = ([], *([{"role": "system", "content": c}] for c in ("Be brief.", "Brief. /no_think")))
    records = [{"messages": system + chat} for system in systems]
    config = {"assistant_only_loss": only_answers, "max_length": None}
    report = data_pass(tmp_path, records, options={"tokenizer": load(name)}, **config)
    assert report.exit_code == 0 and flagged(report).keys() <= warnings
    assert (EMPTY_THINK in flagged(report)) == bool(warnings)
