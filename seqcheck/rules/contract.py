"""Rules on the target as a program."""

from collections.abc import Iterator

from seqcheck.core.downstream import RULE, Call
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Run


def _ran(run: Run) -> bool:
    return not (run.crash and (run.crash.refusal or run.crash.rule != "no-crash"))


@rule("no-crash", "contract", applies=_ran, on_crash=True)
def no_crash(run: Run) -> Iterator[Violation]:
    """Valid input runs, at every supported version.

    A death or a hang counts as a crash. A clear refusal of some options, made while the target is
    built, does not: those cases are skipped. Whatever needs an empty row, or an empty dataset, to
    go wrong is only a warning.
    """
    if crash := run.crash:
        yield Violation(crash.cause, "\n".join([crash.message, *crash.frames]))


# It judges the loaded library's signatures, and so takes no part in the search.
@rule(RULE, "contract", applies=lambda run: False, concerns=lambda spec: False)
def call_compatible(call: Call, *, needed: bool) -> Iterator[Violation]:
    """Calls that downstream code makes still bind.

    A new required argument, or a renamed one, is a TypeError in every trainer built on the library.
    No release suits every downstream release, so it only warns, unless the call is that of the
    release you name: --set downstream=megatron-bridge==0.6.2. For any other code, `seqcheck calls`
    reads the source.
    """
    if call.problem:
        message = f"The call {call} of {call.name} does not bind.\n{call.problem}"
        yield Violation("does not bind", message, warning=not needed)
