"""Writes the script for a finding, with its assertion, and runs it to prove that it shows it."""

import inspect
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from seqcheck.core import downstream
from seqcheck.core.case import Case
from seqcheck.core.errors import Unsupported
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Recipe
from seqcheck.core.options import ONE_MICRO_BATCH, REUSED, spell
from seqcheck.core.result import Result
from seqcheck.core.step import Absent
from seqcheck.environments.building import Environment, environment
from seqcheck.environments.pins import Pins
from seqcheck.rules.rule import RULES
from seqcheck.rules.violation import Bound, Violation
from seqcheck.scripts import measures, running, writing
from seqcheck.scripts.pasting import Name
from seqcheck.scripts.writing import Code, PastedCall, call, literal
from seqcheck.search.replay import jobs_for
from seqcheck.search.session import GivenTarget, Session
from seqcheck.search.trials import Runner, Trials
from seqcheck.targets import catalogue, downstream_calls
from seqcheck.targets.megatron.jobs import megatron_setup
from seqcheck.targets.recipe import DRY_RUN, pretence
from seqcheck.trace.run import Run
from seqcheck.trace.shards import loading_ranks
from seqcheck.trace.vocabulary import FIRST_TRACED, IGNORE

CodeToRun = Callable[[Case], Any]
"""Returns the code that runs a case."""
RANKS = Code("ranks")
"""The script's variable that holds each rank's record."""
DEADLINE = 600
_GONE = "It does not show in these releases. Name those that it shows in with --with."
_HANGS = r"Timed out|timed out|gloo|SIGABRT"
COMPARED = (
    "peer value",
    "repeatability",
    "length",
    "rerun order",
    "resumed order",
    "resumed steps",
)
"""The quantities whose due value depends on the release. Their measures return it as well."""
_CONDITIONS = {
    "at most": "<= {}",
    "at least": ">= {}",
    "a multiple of": "% {} == 0",
    "not": "!= {}",
}


@dataclass(frozen=True)
class Script:
    text: str
    fails_with: str
    """A pattern for what the script prints when it shows the finding."""
    environment: Environment


def make(session: Session, finding: Result, pins: Pins) -> Script:
    """Return the script for a finding. Raise `Unsupported`, with the reason, if there is none."""
    built_in = catalogue.built_ins().get(finding.target)
    if built_in is None or not built_in.libraries:
        raise Unsupported("It is not in a library. `seqcheck replay` shows it.")
    if finding.settings.keys() & built_in.code_settings:
        raise Unsupported(
            "It was found in a checkout, or in your own code. `seqcheck replay` shows it."
        )
    (job,) = jobs_for([finding], None, {})
    assert job is not None
    with session.runner(replace(job, pins=pins)) as runner:
        if finding.rule == downstream.RULE:
            made = _of_call(runner, finding)
        else:
            made = _of_witness(runner, finding, frozenset(job.settings))
    libraries = GivenTarget(finding.target).libraries(job.layout, job.settings)
    return Script(*made, environment(pins, libraries, lambda _: None))


def _of_call(runner: Runner, finding: Result) -> tuple[str, str]:
    """Return the `text` and `fails_with` of a script that shows a call that does not bind."""
    for made in runner.spec.calls:
        if made.problem and made.name == finding.trigger.get(downstream.CALL):
            summary = f"The call {made} of {made.name} does not bind. {made.problem}"
            bind = call(downstream_calls.bind, made.function, made.positional, made.keywords)
            # Every listed call is into Megatron, and its import needs no more than these.
            setup = [pretence(has_limits=False), *megatron_setup(Layout())]
            text = writing.script(
                summary, runner.spec.versions, setup, {"bound": bind}, 'print("It binds:", bound)'
            )
            return text, "TypeError|ImportError|AttributeError"
    raise Unsupported(_GONE)


def _of_witness(runner: Runner, finding: Result, fixed: frozenset[str]) -> tuple[str, str]:
    """Return the `text` and `fails_with` of a script that runs the finding's witness."""
    witness = finding.witness
    spec = runner.spec
    assert witness is not None
    if finding.rule not in RULES or spec.lacks(witness):
        raise Unsupported(_GONE)
    found = Trials(runner, fixed).of(witness).violations(finding.rule)
    if not found:
        raise Unsupported(_GONE)
    violation = min(found, key=lambda violation: violation.cause != finding.cause)
    run = Run(witness, runner.run(witness))
    summary = f"{finding.target} with {spell(finding.trigger)}".removesuffix(" with ")
    if run.crash is None:
        # A rule's message names tokens as a0 and b1, and a script knows only their ids.
        summary += f". This should hold, and does not: {RULES[finding.rule].summary}"
        return _text_of(runner, run, violation, summary), "AssertionError"
    summary += ". " + run.crash.message.partition("\n")[0]
    raised = re.match(r"[A-Z]\w*(?= in )", run.crash.cause)
    pattern = rf"\b{raised[0]}\b" if raised else f"AssertionError|{_HANGS}"
    if run.crash.cause == "shape":  # A peer that has received another shape may stumble over it.
        pattern += "|RuntimeError: Sizes of tensors must match"
    violation = Violation("", "", quantity="crash")
    if run.crash.rule != "no-crash" and witness.layout.tp > 1:
        # A broadcast that does not match may also end quietly, with other bytes on the peer.
        violation = Violation("", "", stage="model_input", quantity="peer value")
    return _text_of(runner, run, violation, summary), pattern


def _text_of(runner: Runner, run: Run, violation: Violation, summary: str) -> str:
    """Return a script that runs the case's recipe, and asserts what the violation expected."""
    timeout = 20 if run.crash and run.crash.rule != "no-crash" else 300  # A hang waits it out.

    def planned(case: Case) -> Recipe:
        recipe = runner.run(case.with_options({DRY_RUN: True}))[0].planned
        assert recipe is not None
        return recipe

    def code_to_run(case: Case) -> Any:
        recipe = planned(case)
        function = Name(recipe.module, recipe.name)
        if not runner.spec.needs_ranks:
            return [call(running.run, function, **recipe.arguments)]
        size = case.layout.world_size
        return call(running.run_on_ranks, size, timeout, function, **recipe.arguments)

    variables = {"ranks": code_to_run(run.case)}
    last_lines = 'print("It ran.")'
    if violation.quantity != "crash":
        variables["found"], last_lines = assertion(run, violation, code_to_run)
    setup = planned(run.case).setup
    if runner.spec.needs_ranks or runner.spec.uses_device:
        setup = (Recipe.of(running.stay_on_this_cpu), *setup)
    return writing.script(summary, runner.spec.versions, setup, variables, last_lines)


def run_script(path: Path, place: Environment) -> tuple[int, str]:
    """Run a script in the environment of its finding, and return its exit code and output."""
    # What an overlay hides from its libraries must be hidden here too.
    start = (
        "import runpy, sys; from seqcheck.environments.activating import activate; "
        "activate(); runpy.run_path(sys.argv[1], None, '__main__')"
    )
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-c", start, path.absolute()],
            env=os.environ | place.variables() | {"TMPDIR": scratch},
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(DEADLINE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        code = process.wait()
        output.seek(0)
        return code, output.read().decode(errors="replace")


def failure_of(script: Script, path: Path) -> tuple[bool, str]:
    """Return whether the script fails as the finding does, and the line that says how it ended."""
    code, output = run_script(path, script.environment)
    lines = [line.strip()[:300] for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    shown = [line for line in errors if re.search(script.fails_with, line)]
    if code and shown:
        return True, shown[-1]
    return False, (errors or lines or ["It printed nothing."])[-1] if code else "It passes."


def assertion(run: Run, violation: Violation, code_to_run: CodeToRun) -> tuple[PastedCall, str]:
    """Return the call that gives `found`, and the statement that asserts what it should be."""
    measure = getattr(measures, violation.quantity.replace(" ", "_"), None)
    if measure is None:
        raise Unsupported("Its rule does not say what to measure. `seqcheck replay` shows it.")
    parameters = inspect.signature(measure).parameters
    argument = partial(_argument, run, violation, code_to_run)
    expected = violation.expected
    quantifier = "all"
    if "ids" in parameters:  # The measure reads a whole grid, and the token picks the cell.
        cell = {}
        # The id of padding, of a special token or of a pair's prompt does not identify a cell.
        if run.source.tokens.tolist().count(violation.token) != 1 or violation.token == argument(
            "pad"
        ):
            if violation.row is not None:
                cell = {"cell": (violation.row, violation.column)}
            elif expected == IGNORE:
                expected = None
            else:
                quantifier = "any"
        read = Name(measure.__module__, measure.__name__)
        found = call(measures.at_token, read, argument("batches"), token=violation.token, **cell)
    else:
        found = call(measure, **{name: argument(name) for name in parameters})
    if violation.quantity in COMPARED:
        failure = literal(f"The {violation.quantity} is {{value}}, and should be {{due}}.")
        return found, f"for value, due in found:\n    assert value == due, f{failure}"
    if expected is None:
        expected = Bound("not", violation.found)
    relation = expected.relation if isinstance(expected, Bound) else ""
    condition = _CONDITIONS.get(relation, "== {}").format("expected")
    should = f"should be {relation} {{expected}}".replace("  ", " ")
    failure = literal(f"The {violation.quantity} {should}. Found: {{found}}")
    return found, (
        f"expected = {literal(expected.value if relation else expected)}\n"
        f"assert {quantifier}(value {condition} for value in found), (\n    f{failure}\n)"
    )


def _argument(run: Run, violation: Violation, code_to_run: CodeToRun, name: str) -> Any:
    """Return the value, or the code, to pass for a measure's parameter of this name.

    A name that has no case here is a field of the violation.
    """
    layout = run.case.layout
    readers = list(violation.ranks or loading_ranks(layout, run.observations))
    match name:
        case "ranks":
            return RANKS
        case "batches" if (
            layout.pp > 1 and violation.stage == "model_input" and violation.batch is None
        ):
            ends = [(rank, layout.group(rank, "pp")[-1]) for rank in readers]
            return call(measures.across_pipelines, RANKS, ends)
        case "batches":
            index = {} if violation.batch is None else {"index": violation.batch}
            return call(measures.batches_of, RANKS, violation.stage, of=readers, **index)
        case "passes":
            return Code(f"[ranks[rank].loader_passes for rank in {literal(readers)}]")
        case "peers":  # The two ranks that are named, or else each rank and its first TP peer.
            pairs = [(rank, layout.group(rank, "tp")[0]) for rank in range(layout.world_size)]
            return [violation.ranks] if violation.ranks else [(a, b) for a, b in pairs if a != b]
        case "pad":
            return run.encoding.pad_ids[0]
        case "unused":  # A first call on the same token ids. Dropping the option would change ids.
            return code_to_run(run.case.with_options({REUSED.name: False}))
        case "accumulated":  # The same step, in the micro-batches that the witness merges.
            return code_to_run(run.case.without(ONE_MICRO_BATCH.name))
        case "steps":
            return _compared_steps(run, violation.quantity)
    return getattr(violation, name)


def _compared_steps(run: Run, quantity: str) -> Code | PastedCall:
    """Return the code that compares each step with its documents run alone."""
    if any(not isinstance(step.whole_gradient, Absent) for step in run.steps):
        return Code("ranks[0].steps")  # Megatron's recipe has compared them.
    documents = {}
    for batch in run.final.batches:
        labels = batch.expected if batch.fields.predicts is None else batch.predicts
        for cells in batch.documents():
            if (last := batch.tokens[cells].max()) >= FIRST_TRACED:
                documents[last] = batch.tokens[cells], labels[cells]
    layout = run.case.layout
    objective = "dpo" if run.case.kind == "preference" else run.policy.loss
    return call(
        measures.compared_steps,
        RANKS,
        groups=[layout.group(first, "cp", "sp") for first in layout.group(0, "dp")],
        documents=list(documents.values()),
        objective=None if quantity == "logit error" else objective,
    )
