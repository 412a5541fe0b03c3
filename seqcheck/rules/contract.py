"""Rules on the target as a program."""

from seqcheck.core.downstream import RULE, DownstreamCall
from seqcheck.core.observation import Crash
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, Violations, in_records, of_crash
from seqcheck.trace.dataset import Prompts, RecordFlag, Records
from seqcheck.trace.run import Run


def _is_not_refused(outcome: Run | Crash) -> bool:
    return isinstance(outcome, Run) or (outcome.rule == "no-crash" and not outcome.refusal)


@rule("no-crash", "contract", when=_is_not_refused, reads=~Observes(0))
def no_crash(outcome: Run | Crash) -> Violations:
    """Valid input runs, at every supported version.

    A death or a hang counts as a crash. A clear refusal of some options, made while the target is
    built, does not: those cases are skipped. Whatever needs an empty row, or an empty dataset, to
    go wrong is only a warning.
    """
    if isinstance(outcome, Crash):
        yield of_crash(outcome)


@no_crash.also(when=lambda records: not records.having(RecordFlag.TRAINED).any())
def _has_data(_: Records) -> Violations:
    yield Violation("no data", "No record has a target, so there is nothing to train on.")


@no_crash.also()
def _fills_a_generation_batch(prompts: Prompts) -> Violations:
    if len(prompts.lengths) < prompts.in_a_batch:
        message = (
            f"A generation batch takes {prompts.in_a_batch:,} prompts, and there are only "
            f"{len(prompts.lengths):,}. TRL drops a batch that is not full, so nothing is trained."
        )
        yield Violation("no data", message)
    yield from in_records(prompts.lengths == 0, "empty prompt", "the prompt has no token.")


# It judges the loaded library's signatures, and so takes no part in the search.
@rule(RULE, "contract", reads=Observes(0))
def call_compatible(call: DownstreamCall) -> Violations:
    """Calls that downstream code makes still bind.

    A new required argument, or a renamed one, is a TypeError in every trainer built on the library.
    No release suits every downstream release, so it only warns, unless the call is that of the
    release you name: --set downstream=megatron-bridge==0.6.2. For any other code, `seqcheck calls`
    reads the source.
    """
    if call.problem:
        message = f"The call {call} of {call.name} does not bind.\n{call.problem}"
        yield Violation("does not bind", message)
