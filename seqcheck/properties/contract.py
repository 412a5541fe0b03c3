"""Rules on the target as a program."""

from collections.abc import Iterator

from seqcheck.properties.rule import Violation, rule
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
