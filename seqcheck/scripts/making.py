"""From a finding to a script, and from the script to proof that it shows the finding."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seqcheck.checking.replay import jobs_for
from seqcheck.checking.session import GivenTarget, Session
from seqcheck.core import downstream
from seqcheck.core.case import Value
from seqcheck.core.errors import Unsupported
from seqcheck.core.options import spell
from seqcheck.core.result import Result
from seqcheck.environments.building import Environment, environment
from seqcheck.rules.rule import RULES, rules_for
from seqcheck.scripts import families, writing
from seqcheck.scripts.evidence import Evidence
from seqcheck.search.trials import Runner, Trials
from seqcheck.trace.run import Run

DEADLINE = 600
_GONE = "It does not show in these releases. Name those that it shows in with --with."
_HANGS = r"Timed out|timed out|gloo|SIGABRT"


@dataclass(frozen=True)
class Script:
    text: str
    fails_with: str
    """A pattern for what it prints when it shows the finding."""
    environment: Environment


def make(session: Session, finding: Result, pins: tuple[str, ...]) -> Script:
    """Raises Unsupported, with the reason, where there is no script to write."""
    if finding.target not in families.FAMILIES:
        raise Unsupported("It is not in a library. `seqcheck replay` shows it.")
    subject = GivenTarget(finding.target)
    if subject.built_in and finding.settings.keys() & subject.built_in.code_settings:
        raise Unsupported("It was found in a checkout. Check a release, and write it from that.")
    (job,) = jobs_for([finding], None, {})
    assert job is not None
    with session.runner(subject, job, pins, None) as runner:
        if finding.rule == downstream.RULE:
            made = _of_call(runner, finding)
        else:
            made = _of_witness(runner, finding, frozenset(job.settings))
    libraries = subject.libraries(job.layout, job.settings)
    return Script(*made, environment(pins, libraries, lambda _: None))


def _of_call(runner: Runner, finding: Result) -> tuple[str, str]:
    for call in runner.spec.calls:
        if call.problem and call.name == finding.trigger.get(downstream.CALL):
            summary = f"The call {call} of {call.name} does not bind. {call.problem}"
            text = writing.script("call", summary, runner.spec.versions, call=call)
            return text, "TypeError|ImportError"
    raise Unsupported(_GONE)


def _of_witness(runner: Runner, finding: Result, fixed: frozenset[str]) -> tuple[str, str]:
    witness, spec = finding.witness, runner.spec
    assert witness is not None
    if finding.rule not in RULES or spec.lacks(witness):
        raise Unsupported(_GONE)
    found = Trials(runner, rules_for(spec), fixed).of(witness).violations(finding.rule)
    if not found:
        raise Unsupported(_GONE)
    violation = min(found, key=lambda violation: violation.cause != finding.cause)
    run = plain = Run(witness, runner.run(witness))
    if neutral := RULES[finding.rule].neutral:
        without = witness.without(neutral.name)
        plain = Run(without, runner.run(without))
    evidence = Evidence.of(run, plain, finding.rule, violation)
    text = text_of(runner, finding.target, evidence, finding.trigger)
    if run.crash is None:
        return text, "AssertionError"
    raised = re.match(r"[A-Z]\w*(?= in )", run.crash.cause)
    return text, rf"\b{raised[0]}\b" if raised else f"AssertionError|{_HANGS}"


def text_of(runner: Runner, target: str, evidence: Evidence, trigger: Mapping[str, Value]) -> str:
    if evidence.check is None:
        raise Unsupported(f"There is no short form of {evidence.rule}.")
    (template, own), seen = families.FAMILIES[target], families.Seen(runner, evidence.run)
    # A rule's message names tokens as a0 and b1, and a script knows only their ids.
    said = f"This should hold, and does not: {RULES[evidence.rule].summary}"
    if crash := evidence.run.crash:
        said = crash.message.partition("\n")[0]
    summary = target + f" with {spell(trigger)}" * bool(trigger) + f". {said}"
    facts = families.common(seen) | own(seen) | {"e": evidence, "check": evidence.check}
    return writing.script(template, summary, runner.spec.versions, **facts)


def run_script(path: Path, place: Environment) -> tuple[int, str]:
    """Its exit code and output, in the environment that the finding was replayed in."""
    # What an overlay hides from its libraries must be hidden here too.
    start = (
        "import os, runpy, sys; from seqcheck.environments.hiding import hide; "
        "hide(os.environ['SEQCHECK_HIDDEN'].split()); runpy.run_path(sys.argv[1], None, '__main__')"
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
    """Whether it fails as the finding does, and the line that says how it ended."""
    code, output = run_script(path, script.environment)
    lines = [line.strip()[:300] for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w.]*(Error|Exception)\b", line)]
    shown = [line for line in errors if re.search(script.fails_with, line)]
    if code and shown:
        return True, shown[-1]
    return False, (errors or lines or ["It printed nothing."])[-1] if code else "It passes."
