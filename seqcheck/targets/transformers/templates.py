"""Chat templates, through TRL's SFTTrainer."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from seqcheck.core.case import Case, Value
from seqcheck.core.chat import Masking
from seqcheck.core.errors import Unsupported
from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import Options, option
from seqcheck.core.spec import Inputs, Observes, Refusal, RunsIn, TargetSpec
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.named_templates import (
    Template,
    has_training_variant,
    is_from_template,
    marks_answers,
    named,
    shipped,
)
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.transformers.template_conversations import as_record, conversations
from seqcheck.targets.trl import trl_releases
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES
from seqcheck.tiny.models import byte_tokenizer, tiny_model
from seqcheck.trace.chats import ChatReader, endings_of, stop_ids

SPLIT = "conversational_prompt_completion"
NEEDS_PROCESSOR = "It needs its processor: TRL tries a tokenizer's template on plain strings."
BYTES = (
    "a template with no tokenizer gets one of bytes, with the template's tags as its tokens, so "
    "what a real one merges, and which tokens the model stops at, are not known"
)


def stop_settings(name: str, revision: str | None = None) -> list[Any]:
    """Return the config that says at which tokens a model stops, in a list of one or none.

    That is its generation config or, if it has none, its model config.
    """
    from transformers import AutoConfig, GenerationConfig

    with suppress(Exception):  # A tokenizer may come alone.
        return [GenerationConfig.from_pretrained(name, revision=revision)]
    with suppress(Exception):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return [config.get_text_config()]
    return []


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    template: str | None = option(None, open=True, at_load=True)
    format: str = option(SPLIT, "messages")
    assistant_only_loss: bool = option(False, True, needs={"format": ("messages",)})


def run_template(
    record: Record, source: dict[str, Any] | str, rows: list[dict[str, Any]], only_answers: bool
) -> None:
    """Prepare and collate each row with an SFTTrainer.

    Record the `trainer`, the `chats` that the template takes, and in `stopped` the error of each
    other row. If the template raises as the trainer is built, record `template_raised`.
    """
    import datasets
    import trl
    from transformers import AutoTokenizer

    if isinstance(source, str):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    else:
        tokenizer = byte_tokenizer(**source)
    waiting = list(range(len(rows)))

    # A stream, since Arrow cannot hold both strings and lists of parts in one column.
    def remaining() -> Any:
        yield from (rows[index] for index in tuple(waiting))

    record.is_building = True
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = {"use_cpu": True, "bf16": False, "report_to": [], "max_steps": 1}
        config = trl.SFTConfig(folder, max_length=None, assistant_only_loss=only_answers, **on_cpu)
        try:
            trainer = trl.SFTTrainer(
                model=tiny_model(),
                args=config,
                train_dataset=datasets.IterableDataset.from_generator(remaining),
                processing_class=tokenizer,
            )
        except Exception as error:
            if is_from_template(error):
                record.template_raised = True
            raise
    record.is_building = False
    record.trainer = trainer
    while waiting:
        try:
            for row in trainer.train_dataset:
                batch = trainer.data_collator([row])
                tokens = {key: batch[key][0].tolist() for key in ("input_ids", "labels")}
                record.chats.append({"row": waiting.pop(0), **tokens})
            return
        except Exception as error:
            # TRL itself raises if the template marks no part of a conversation as an answer.
            if not (is_from_template(error) or "has no assistant tokens" in str(error)):
                raise
            record.stopped[waiting.pop(0)] = f"{type(error).__name__}: {error}"[:200]


def _ways(text: str, *, every: bool) -> Iterator[dict[str, Value]]:
    """Yield the options of each way to train with a template.

    Without `every`, as in a sweep of all templates, yield only the way that masks the most.
    """
    if every or not marks_answers(text):
        yield {}
    if every:
        yield {"format": "messages"}
    if marks_answers(text) or (every and has_training_variant(text)):
        yield {"format": "messages", "assistant_only_loss": True}


def _template_of(case: Case) -> Template:
    return named(str(case.options.get("template") or next(iter(shipped()))))


class Templates(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(self, job: Job) -> None:
        from trl import SFTTrainer  # noqa: F401

        if not trl_releases.TEMPLATES_SUPPORTED.holds:
            raise Unsupported("transformers.templates needs trl 1.0 or later.")
        chosen = job.settings.get("template")
        own = None if chosen is None else named(str(chosen))
        texts = {str(chosen): own.text} if own else shipped()
        if not texts:
            raise Unsupported("This TRL ships no template files. Name one: --set template=FILE.")
        examples = conversations(crossed=chosen is not None)
        cases = tuple(
            Case(examples=examples, options={"template": name, **way})
            for name, text in texts.items()
            for way in _ways(text, every=chosen is not None)
        )
        self.spec = TargetSpec(
            options=TemplateOptions.offered(template=(None, *shipped())),
            observes=Observes.CHATS,
            inputs=Inputs(
                cases=cases, adds_eos=True, longest_row=0, many_rows=False, empty_rows=False
            ),
            process=RunsIn.WORKER,
            max_examples=len(cases),
            slow=True,
            versions=versions(*TRL_LIBRARIES),
            stand_ins=() if own and isinstance(own.source, str) else (BYTES,),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        chosen = TemplateOptions.of(self.spec.values(case))
        template = _template_of(case)
        rows = [
            as_record(example, template.reasoning_key, all_parts=template.needs_parts)
            for example in case.examples
        ]
        if chosen.format == SPLIT:
            for row in rows:
                *row["prompt"], last = row.pop("messages")
                row["completion"] = [last]
        recipe = Recipe.of(
            run_template, source=template.source, rows=rows, only_answers=chosen.assistant_only_loss
        )
        return Observation(), recipe

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        trainer = record.trainer
        if trainer is None:
            if seen.crash and _template_of(case).needs_parts and record.template_raised:
                message = f"{NEEDS_PROCESSOR} {seen.crash.message}"
                seen.crash = replace(seen.crash, message=message, refusal=True)
            return
        given = self.plan(case)[1].arguments
        tokenizer = trainer.processing_class
        swapped = getattr(trainer, "chat_template", None)
        is_real = isinstance(given["source"], str)
        stops = stop_ids(tokenizer, *(stop_settings(given["source"]) if is_real else ()))
        endings = replace(
            endings_of(tokenizer, stops, swapped),
            stops=stops if is_real else None,
            added=stop_ids(trainer.model.generation_config) - stop_ids(tiny_model().config),
        )
        masking: Masking = "prompt" if "prompt" in given["rows"][0] else "nothing"
        masking = "all but answers" if given["only_answers"] else masking
        reader = ChatReader(tokenizer, swapped, endings, masking)
        for made in record.chats:
            row = given["rows"][made["row"]]
            prompt = row.get("prompt", [])
            answer = row.get("completion") or row["messages"]
            trained = [label != IGNORE for label in made["labels"]]
            chat = reader.read(made["row"], row, prompt, answer, made["input_ids"], trained)
            seen.chats.append(chat)
        seen.stopped = record.stopped


TARGET = BuiltIn(
    name="transformers.templates",
    summary="Chat templates, on conversations with reasoning, parts and tools",
    load=Templates,
    libraries=TRL_LIBRARIES,
    trains=False,
    refusals=(Refusal(NEEDS_PROCESSOR),),
)
