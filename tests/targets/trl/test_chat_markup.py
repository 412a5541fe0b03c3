"""The rollout and image targets under other chat templates."""

from types import SimpleNamespace

import pytest
import trl
from verdicts import found_in

from seqcheck.core.case import Case, Example
from seqcheck.core.errors import BadSetting
from seqcheck.search.trials import Trials
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.targets.named_templates import named
from seqcheck.targets.trl.chat_markup import SHAPES, markup_of, tokenizer_of, tool_turn
from seqcheck.tiny.models import byte_tokenizer
from seqcheck.trace.vocabulary import NEWLINE

ROWS = (Example(prompt=1, completion=2), Example(prompt=3, completion=1))
PAIRS = (Example(prompt=1, completion=2, rejected=1), Example(prompt=2, completion=1, rejected=2))
TOOLS = {"format": "conversational", "tools": True}
IMAGES = {"format": "conversational_prompt_completion", "images": "fixed"}
JOBS = {
    "trl.grpo": (ROWS, TOOLS),
    "trl.rloo": (ROWS, {"format": "conversational"}),
    "trl.gkd": (ROWS, {}),
    "trl.sft": (ROWS, IMAGES),
    "trl.dpo": (PAIRS, {"format": "conversational", "images": "grid"}),
}


def broken(target, template, examples=None):
    driver = load(Job(target=target, settings={"template": template}))
    usual, options = JOBS[target]
    kind = driver.spec.inputs.kinds[0]
    case = Case(examples=examples or usual, kind=kind, options=options | {"template": template})
    runner = SimpleNamespace(spec=driver.spec, run=lambda case: [driver.observe(case)])
    trial = Trials(runner).of(case)
    assert trial.real, trial.crash
    return {rule for rule, violations in trial.verdicts.items() if violations}


@pytest.mark.parametrize("template", [*SHAPES, "qwen3"])
@pytest.mark.parametrize("target", JOBS)
def test_a_real_trainer_arrives_at_the_templates_tokens(target, template):
    """GKD takes the generation prompt to be a prefix, as tests/upstream shows."""
    is_known = (target, template) == ("trl.gkd", "opens_think")
    assert broken(target, template) == ({"supervision-exact"} if is_known else set())


def test_a_template_may_be_a_file_a_tokenizer_or_a_processors(tmp_path):
    (tmp_path / "mine.jinja").write_text(named("llama3").text)
    byte_tokenizer(**named("llama3").source).save_pretrained(tmp_path)
    for template in (str(tmp_path / "mine.jinja"), str(tmp_path), "smolvlm"):
        assert broken("trl.sft", template) == set()


def test_prompts_that_are_left_out_need_no_tokens():
    assert broken("trl.rloo", "ends_turns", ROWS * 5) == set()


def test_a_template_that_refuses_an_empty_message_is_given_none():
    assert broken("trl.sft", "mistral_v2", (Example(prompt=1), *ROWS)) == set()


@pytest.mark.parametrize(
    ("text", "says"),
    [("{{ raise_exception('no') }}", "raises on"), ("{{ messages[0].content }}", "once each")],
)
def test_an_unusable_template_is_refused_as_the_target_loads(tmp_path, text, says):
    (tmp_path / "bad.jinja").write_text(text)
    with pytest.raises(BadSetting, match=says):
        load(Job(target="trl.grpo", settings={"template": str(tmp_path / "bad.jinja")}))


def test_the_tool_turn_is_read_off_the_template():
    tokenizer = tokenizer_of(markup_of("ends_turns"))
    turn = tokenizer.convert_ids_to_tokens(tool_turn(tokenizer, "look_up"))
    assert "".join(turn) == "\n<tool> t16;<eos>\n<assistant>"
    assert tool_turn(tokenizer_of(markup_of("llama3")), "look_up") is None


@pytest.mark.parametrize("part", [slice(1, None), slice(-1)], ids=["start", "end"])
@pytest.mark.parametrize("template", [{}, {"template": "ends_turns"}], ids=str)
def test_a_tool_turn_that_lacks_a_token_is_caught(part, template):
    class Twin(trl.GRPOTrainer):
        def _get_tool_suffix_ids(self, messages):
            return super()._get_tool_suffix_ids(messages)[part]

    case = Case(examples=ROWS, kind="rollout", options=TOOLS | template)
    assert found_in(Twin, case) == {"rollout-intact: tool turn"}


def test_a_lost_newline_after_eos_is_not_called_a_lost_end_token():
    class Twin(trl.SFTTrainer):
        def __init__(self, **given):
            super().__init__(**given)
            collate = self.data_collator

            def without_newline(rows):
                batch = collate(rows)
                assert batch["input_ids"][0, -1] == NEWLINE
                per_token = ("input_ids", "attention_mask", "labels")
                return {**batch, **{key: batch[key][:, :-1] for key in per_token}}

            self.data_collator = without_newline

    found = found_in(Twin, Case(examples=ROWS[:1], options=IMAGES | {"template": "ends_turns"}))
    assert "tokens-conserved: lost" in found and "one-terminator: no end token" not in found
