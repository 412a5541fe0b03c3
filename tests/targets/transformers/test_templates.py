"""Chat templates through the real trainer. Each fault is one change to a sound template."""

import json
import runpy

import pytest
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from verdicts import ROOT

import seqcheck
from seqcheck.core.case import Case
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.targets.driver import Job
from seqcheck.targets.transformers import templates
from seqcheck.targets.transformers.template_conversations import as_record, conversations
from seqcheck.targets.transformers.templates import Templates
from seqcheck.trace.run import Run

SOUND = (
    "{% macro text(c) %}{% if c is string %}{{ c | trim }}{% elif c %}"
    "{% for part in c %}{{ part.text }}{% endfor %}{% endif %}{% endmacro %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.role == 'assistant' %}{{ '\\n' }}{% generation %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ text(m.content) }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}"
    "{{ call.function.arguments if call.function.arguments is string "
    "else call.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>{% endgeneration %}"
    "{% else %} {{ text(m.content) }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{{ '\\n' }}{% endif %}"
)
END, ANSWER = "<|im_end|>{% endgeneration %}", "{{ text(m.content) }}{% for call"
FAULTS = {
    "record-rendered: text lost": ("for part in c", "for part in c[:1]"),
    "record-rendered: tool call lost": ("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
    "record-rendered: repeated": ("{% else %} ", "{% else %} {{ text(m.content) }} "),
    "record-rendered: changed": ("c | trim", "c | trim | replace('w1', '...')"),
    "record-rendered: respaced (warns)": ("c | trim", "c.split() | join('\\t')"),
    "prompt-is-prefix: no generation prompt (warns)": ("if add_generation_prompt", "if false"),
    "record-rendered: parts printed": ("{% for part in c %}{{ part.text }}{% endfor %}", "{{ c }}"),
    "record-rendered: reasoning lost (warns)": ("if m.reasoning_content", "if false"),
    "record-rendered: earlier reasoning dropped (warns)": (
        "if m.reasoning_content",
        "if m.reasoning_content and loop.last",
    ),
    "record-rendered: tools lost (warns)": ("tools or []", "[]"),
    "record-rendered: encoded twice (warns)": ("arguments is string", "arguments is none"),
    "record-rendered: null printed (warns)": (
        ANSWER,
        "{{ text(m.content) if m.content is string or m.content else none }}{% for call",
    ),
    "supervision-exact: prompt trained": (
        "{% else %} {{ text(m.content) }}",
        "{% else %} {% generation %}{{ text(m.content) }}{% endgeneration %}",
    ),
    "supervision-exact: answer not trained": (
        ANSWER,
        "{% endgeneration %}{{ text(m.content) }}{% generation %}{% for call",
    ),
    "supervision-exact: header trained (warns)": (
        "<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}{{ '\\n' }}{% generation %}",
        "<|im_start|>{% if m.role != 'assistant' %}{{ m.role }}:{% endif %}"
        "{% if m.role == 'assistant' %}{% generation %}{{ 'assistant:\\n' }}",
    ),
    "supervision-exact: markup trained (warns)": (END, f" Hope that helps!{END}"),
    "supervision-exact: empty reasoning trained (warns)": (
        "</think>{% endif %}",
        "</think>{% elif '</think>' not in text(m.content) %}<think></think>{% endif %}",
    ),
    "supervision-exact: reasoning after an empty block": (
        "</think>{% endif %}",
        "</think>{% elif '</think>' in text(m.content) %}<think></think>{% endif %}",
    ),
    "one-terminator: masked": (END, "{% endgeneration %}<|im_end|>"),
    "one-terminator: two end tokens (warns)": (END, f"<|im_end|>{END}"),
    "one-terminator: no end token (warns)": (END, "{{ '\\n' }}{% endgeneration %}"),
    "prompt-is-prefix: other prompt": ("<|im_start|>assistant:", "<|im_start|>model:"),
    "prompt-is-prefix: reasoning differs (warns)": (
        "assistant:{{ '\\n' }}{% endif %}",
        "assistant:{{ '\\n' }}<think>{% endif %}",
    ),
    "prompt-is-prefix: history rewritten (warns)": (
        "{% else %} ",
        "{% else %}{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
        "{{ ' (latest)' if m == users | last else '' }} ",
    ),
    "tokenised-as-whole: merged (warns)": ("{{ '\\n' }}", "{{ ' ' }}"),
}


def findings(template, **options):
    driver = Templates(Job(target="transformers.templates", settings={"template": str(template)}))
    options = options or {"format": "messages", "assistant_only_loss": True}
    case = Case(
        examples=conversations(crossed=False), options={"template": str(template)} | options
    )
    seen = driver.observe(case)
    assert seen.crash is None and len(seen.chats) > len(seen.stopped)
    return {
        f"{rule}: {violation.cause}{' (warns)' if violation.warning else ''}"
        for rule, violations in judge(Run(case, [seen]), rules_for(driver.spec)).items()
        for violation in violations
    }


@pytest.mark.parametrize("finding", FAULTS)
def test_a_fault_is_found_and_nothing_else_fails(tmp_path, finding):
    old, new = FAULTS[finding]
    assert old in SOUND
    (tmp_path / "wrong.jinja").write_text(SOUND.replace(old, new))
    found = findings(tmp_path / "wrong.jinja")
    assert finding in found and {each for each in found if "warns" not in each} <= {finding}


@pytest.mark.long
def test_a_sound_template_passes_every_rule_as_it_is_saved_on_windows(tmp_path):
    text = SOUND.replace("{% for m in", "\r\n{%- for m in")
    (tmp_path / "sound.jinja").write_bytes(text.encode("utf-8-sig"))
    settings = {"template": str(tmp_path / "sound.jinja")}
    report = seqcheck.check("transformers.templates", settings=settings, isolate=False)
    assert {result.status for result in report.results} == {"passed"} and len(report.results) == 6


@pytest.mark.long
def test_a_finding_has_one_conversation_as_its_witness_and_can_be_accepted(cli):
    ask = ("check", "transformers.templates", "--set", "template=qwen3")
    done = cli(*ask, "--json", "r.json")
    (lost,) = seqcheck.Report.load("r.json").failures
    assert done.exit_code == 1 and "leaves out the text “w2” in message 2" in done.output
    assert [segment.form for segment in lost.witness.examples[0].segments] == ["text", "parts"]
    assert cli("accept", "r.json", "--known", "k.json", "--reason", "No parts.").exit_code == 0
    assert cli(*ask, "--known", "k.json").exit_code == 0


def test_a_processors_template_is_given_only_parts():
    assert templates.named("idefics3").needs_parts
    assert "record-rendered: text lost" not in findings("idefics3", format="messages")


@pytest.mark.long
def test_the_report_counts_the_conversations_that_a_template_raised_on(tmp_path):
    strict = "{% if tools %}{{ raise_exception('No tools.') }}{% endif %}"
    (tmp_path / "strict.jinja").write_text(strict + SOUND)
    settings = {"template": str(tmp_path / "strict.jinja")}
    report = seqcheck.check("transformers.templates", settings=settings, isolate=False)
    examples = conversations(crossed=True)
    rows = [as_record(example, "reasoning_content", all_parts=False) for example in examples]
    with_tools = sum(bool(row["tools"]) for row in rows)
    (left_out,) = (result for result in report.results if result.status == "skipped")
    assert left_out.message.startswith(f"{3 * with_tools} of {3 * len(rows):,} conversations were")
    assert left_out.message.endswith("TemplateError: No tools.")


def crash_of(template):
    driver = Templates(Job(target="transformers.templates", settings={"template": template}))
    return driver.observe(driver.spec.inputs.cases[0]).crash


def out_of_order(*_, **__):
    raise KeyError("out of order")


def test_a_crash_outside_the_template_is_not_left_out(monkeypatch):
    monkeypatch.setattr(DataCollatorForLanguageModeling, "torch_call", out_of_order)
    assert crash_of("qwen3").error == "KeyError"


def test_only_its_own_error_makes_a_processors_template_a_refusal(monkeypatch):
    assert crash_of("llava_next").refusal
    monkeypatch.setattr("transformers.Trainer.__init__", out_of_order)
    crash = crash_of("idefics3")
    assert (crash.error, crash.refusal) == ("KeyError", False)


def test_a_tokenizer_that_does_not_stop_at_the_end_of_a_turn(tmp_path):
    source = {"template": SOUND, "special": ["<|im_start|>", "<|im_end|>"], "tags": []}
    templates.byte_tokenizer(**source, end="<eos>").save_pretrained(tmp_path / "base")
    assert findings(tmp_path / "base") == {"one-terminator: not a stop token (warns)"}
    tokenizer = templates.byte_tokenizer(**source, end="<eos>")
    tokenizer.save_pretrained(tmp_path / "chat")
    stops = {"eos_token_id": tokenizer.convert_tokens_to_ids(["<eos>", "<|im_end|>"])}
    (tmp_path / "chat/generation_config.json").write_text(json.dumps(stops))
    assert findings(tmp_path / "chat") == set()


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("absent.jinja", None, "no template file"),
        ("qwen33", None, "Did you mean 'qwen3'"),
        ("empty.jinja", b"\n", "is empty"),
        ("broken.jinja", b"\n{% for %}", "Line 2 of the template"),
        ("wide.jinja", SOUND.encode("utf-16"), "as UTF-8"),
    ],
)
def test_a_bad_template_is_refused_with_the_cause(tmp_path, monkeypatch, name, content, says):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(seqcheck.CannotCheck, match=says):
        Templates(Job(target="transformers.templates", settings={"template": name}))


@pytest.mark.long
def test_the_table_in_the_docs_is_current():
    written = runpy.run_path(str(ROOT / "results/templates.py"))
    assert written["page"]() == written["PAGE"].read_text()
