"""The sweep of templates, beside rendering and tokenising its conversations, in CPU time."""

import time
from contextlib import suppress

from transformers.utils import chat_template_utils

from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.targets.driver import Job
from seqcheck.targets.named_templates import named
from seqcheck.targets.transformers import templates
from seqcheck.targets.transformers.template_conversations import as_record
from seqcheck.targets.transformers.templates import Templates
from seqcheck.trace.run import Run


def render(case):
    """Each conversation, and the prompt before each of its answers."""
    template = named(case.options["template"])
    tokenizer = templates.byte_tokenizer(**template.source)
    for example in case.examples:
        row = as_record(example, template.reasoning_key, all_parts=template.needs_parts)
        chat, tools = row["messages"], row["tools"]
        with suppress(Exception):
            tokenizer.apply_chat_template(chat, tools, chat_template=template.text)
            for at in (at for at, message in enumerate(chat) if message["role"] == "assistant"):
                tokenizer.apply_chat_template(chat[:at], tools, add_generation_prompt=True)


def test_template_sweep(benchmark, record):
    driver, times = Templates(Job(target="transformers.templates")), []

    def sweep(case):
        judge(Run(case, [driver.observe(case)]), rules_for(driver.spec))

    def both():
        for work in (sweep, render):
            chat_template_utils._compile_jinja_template.cache_clear()
            began = time.process_time()
            for case in driver.spec.inputs.cases:
                work(case)
            times.append(time.process_time() - began)

    benchmark.pedantic(both, rounds=1)
    record("rendering", times[1], times[0], 1 / 1.5)
