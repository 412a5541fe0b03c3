"""A stored preflight holds none of the user's text, whatever was found, unless asked to."""

import json
import warnings
from pathlib import Path

import pytest
import trl
from jobs import jsonl, write_job

import seqcheck
from seqcheck.tiny.models import byte_tokenizer

CANARY = "zqxcanary"
TEXT = f"{CANARY} says “hi” and ” {CANARY}\n{CANARY}"
TURNS = (
    "{% for m in messages %}<{{ m.role }}>BODY<eos>{% endfor %}"
    "{% if add_generation_prompt %}ASK{% endif %}"
)
RAISE = "{{ raise_exception(messages[0].content) }}"


def template(body="{{ m.content }}", ask="<assistant>"):
    return TURNS.replace("BODY", body).replace("ASK", ask)


def chat(*roles, **more):
    roles = roles or ("user", "assistant")
    return {"messages": [{"role": role, "content": TEXT, **more} for role in roles]}


def case(cause, data, name="a.jsonl", text=None, **config):
    content = data if isinstance(data, str) else jsonl(data)
    return pytest.param(cause, name, content, text or template(), config, id=f"{cause} {name}")


SPLIT = {"prompt": TEXT, "completion": TEXT}
CASES = [
    case(None, [SPLIT]),
    case(None, [{"prompt": TEXT}] * 8, reward_funcs=["accuracy_reward"]),
    case("cut", [{"text": TEXT}], max_length=12, packing=True),
    case("identical", [{"prompt": TEXT, "chosen": TEXT, "rejected": TEXT}]),
    case("text lost", [chat("user", CANARY, "assistant")], text=template("")),
    case("changed", [chat()], text=template("{{ m.content[:12] }}")),
    case("repeated", [chat()], text=template("{{ m.content }} {{ m.content }}")),
    case("unknown role", [chat(CANARY, "assistant")]),
    case("reasoning lost", [chat(reasoning_content=TEXT)]),
    case("tools lost", [chat() | {"tools": [{"type": "function", "function": {"name": CANARY}}]}]),
    case("other prompt", [chat()], text=template(ask="<bot>")),
    case("prompt refused", [chat()], text=template(ask=RAISE)),
    case(
        "TemplateError in raise_exception",
        [chat(), chat("user", "assistant", "user", "assistant")],
        text=template() + f"{{% if messages[2:] %}}{RAISE}{{% endif %}}",
    ),
    case(
        "ValueError in _remove_unused_columns",
        [SPLIT | {CANARY: 1}],
        dataset_kwargs={"skip_prepare_dataset": True},
    ),
    case("broken record", [SPLIT, {"prompt": TEXT, "completion": {CANARY: TEXT}}]),
    case("broken record", [{"messages": [{"role": "user", CANARY: TEXT}]}], "b.jsonl"),
    case("unknown format", f"{CANARY},{CANARY} too\na,b\n", "a.csv"),
    case("file misread", json.dumps({CANARY: [SPLIT]}), "a.json"),
    case("file not loaded", f'{{"{CANARY}": 1, "{CANARY}": 2}}'),
]


def preflight(cli, name, content, text, config, *flags):
    """Returns what the terminal showed, and the report in each stored form."""
    byte_tokenizer(text, ["<user>", "<assistant>"], [], "<eos>").save_pretrained("bytes")
    Path(name).write_text(content)
    write_job(".", [], **config)
    words = ["--config", "job.yaml", "--data", name, "--tokenizer", "bytes", "--data-only"]
    shown = cli("preflight", *words, "--json", "r.json", *flags).output
    cli("report", "r.json", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
    return shown, [Path(f"r.{form}").read_text() for form in ("json", "html", "md", "xml")]


@pytest.mark.parametrize(("cause", "name", "content", "text", "config"), CASES)
def test_only_the_terminal_and_keep_text_have_it(cli, cause, name, content, text, config):
    shown, stored = preflight(cli, name, content, text, config)
    results = seqcheck.Report.load("r.json").results
    assert cause is None or cause in {result.cause for result in results}
    assert CANARY in shown
    assert not any(CANARY[:3] in form or CANARY[-6:] in form for form in stored)
    assert not any(result.table for result in results)  # Its tokens would be single letters.
    _, stored = preflight(cli, name, content, text, config, "--keep-text")
    assert CANARY in stored[0] and CANARY in stored[1]


def test_a_warning_of_trls_that_repeats_a_record(cli, monkeypatch):
    """No warning of this release does, so one is given from inside TRL's module."""
    module = vars(trl.trainer.sft_trainer)
    code = "lambda row, real=is_conversational: warn(str(row)) or real(row)"
    monkeypatch.setitem(module, "warn", warnings.warn)
    monkeypatch.setitem(module, "is_conversational", eval(code, module))
    shown, stored = preflight(cli, "a.jsonl", jsonl([SPLIT]), template(), {})
    assert CANARY in shown.partition("TRL warns")[2].partition("records from")[0]
    assert "TRL warns" in stored[0] and not any(CANARY in form for form in stored)


def test_the_page_gives_each_span_by_its_size(cli):
    record = {"prompt": "abc", "completion": "defg"}
    _, (_, page, *_) = preflight(cli, "a.jsonl", jsonl([record]), template(), {}, "--batch", "1")
    assert "[context: 3]" in page and "[trained: 5]" in page and "--keep-text" in page
