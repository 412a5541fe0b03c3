"""Runs cases on a target and judges them, each only once, and predicts which would hang."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from seqcheck.core.case import Case
from seqcheck.core.example_shapes import plain_example
from seqcheck.core.observation import Observation
from seqcheck.core.options import REUSED
from seqcheck.core.spec import Observes, TargetSpec
from seqcheck.processes.lanes import Lanes
from seqcheck.rules.judge import Verdicts, judge
from seqcheck.rules.rule import Rule, rules_for
from seqcheck.rules.violation import Violation
from seqcheck.targets.collator_calls import earlier_cases
from seqcheck.trace.run import Comparison, OtherRows, Run

MOST_HANGS = 8
"""After this many hangs, a search runs no new case."""
SHRINK_RUNS = 250
REFUSAL = "refusal"
"""Takes the place of a rule's id where the target refused the case."""
UNEXPECTED = "unexpected refusal, "
"""Begins the cause of a refusal that a built-in target does not declare."""


def _traits(case: Case) -> set[object]:
    """Return what might make a case hang: its options, and the number and length of its rows."""
    lengths = [row.length for row in case.examples]
    rows = case.row_count
    return {
        *case.options.items(),
        ("empty row", case.has_empty_rows),
        ("rows", rows),
        *(("rows from", 1 << bits) for bits in range(rows.bit_length())),
        *(("longest from", 1 << bits) for bits in range(max(lengths, default=0).bit_length())),
    }


class Hangs:
    """Predicts which cases would hang as earlier ones did, since a hang costs a whole deadline."""

    def __init__(self) -> None:
        self.count = 0
        self._harmless: set[object] = set()
        self._suspects: list[set[object]] = []
        """For each kind of hang, the traits that all its cases have and no finished case has."""

    def note(self, case: Case, *, hung: bool) -> None:
        traits = _traits(case)
        if not hung:
            self._harmless |= traits
            return
        self.count += 1
        for suspects in self._suspects:
            if (suspects & traits) - self._harmless:
                suspects &= traits
                return
        self._suspects.append(traits)

    def likely(self, case: Case) -> bool:
        """True if the case has all the traits of some kind of hang, or too many cases have hung."""
        if self.count >= MOST_HANGS:
            return True
        left = filter(None, (suspects - self._harmless for suspects in self._suspects))
        return any(suspects <= _traits(case) for suspects in left)


class Runner(Protocol):
    """A loaded target that runs cases: in this process, or on a world of ranks."""

    spec: TargetSpec
    launcher: str | None
    backend: str | None

    @property
    def device(self) -> str: ...
    @property
    def stand_ins(self) -> tuple[str, ...]: ...
    def run(self, case: Case) -> list[Observation]: ...
    def stop(self) -> object: ...


@dataclass
class Trial:
    """What running and judging one case showed."""

    case: Case
    verdicts: Verdicts
    """The violations of each rule that applied, and under `REFUSAL` the target's refusal."""
    longest: int = 0
    """The most tokens in one row of the output."""
    real: bool = False
    """The case ran to its end, had no empty row, and some of its tokens reached the output."""
    crash: str | None = None
    hung: bool = False
    stopped: list[str] = field(default_factory=list)
    """For each conversation that a chat template raised on, the error."""

    def violations(self, rule: str) -> list[Violation]:
        return self.verdicts.get(rule, [])


def rule_behind(rule: str, cause: str) -> str:
    """Return the rule whose violations a stored finding is among. A warning of an unexpected
    refusal is stored under `no-crash`, and shows as a refusal."""
    return REFUSAL if rule == "no-crash" and cause.startswith(UNEXPECTED) else rule


def _hung(run: Run) -> bool:
    crash = run.crash
    return crash is not None and (crash.cause in ("hung", "flood") or crash.error == "TimeoutError")


class Trials:
    """Runs and judges cases, and remembers each trial."""

    def __init__(
        self, runner: Runner, fixed: Collection[str] = (), rules: Sequence[Rule] = ()
    ) -> None:
        """`fixed` names the user's own settings. By default, all the target's rules are applied."""
        self.runner = runner
        self.spec = runner.spec
        self.fixed = fixed
        self.rules = rules or rules_for(self.spec)
        self.neutral = {
            r.neutral.name: r for r in self.rules if r.neutral and r.neutral.name not in fixed
        }
        self.done: dict[str, Trial] = {}
        self.runs = 0
        self.hangs = Hangs()
        self.keys: set[str] = set()
        """Every key of the target's output."""
        self.obeyed: set[str] = set()
        """The declared policies that were in force in some run."""
        self.had_limit = False
        self.dense = False
        """Some tensor grew with the square of the length."""
        self.unexamined: list[Case] = []
        """Cases that were run only for comparison, and crashed. The search takes them up."""
        self._recent: dict[str, Run] = {}
        self._usual_keys: set[object] = set()

    def of(self, case: Case) -> Trial:
        """Return the case's trial, and run the case if it is new."""
        key = case.key
        if key not in self.done:
            self.done[key] = self._judge(case)
        return self.done[key]

    def expect(self, cases: Iterable[Case]) -> None:
        """Let the runner begin the runs that these cases will need, if it has cores to spare."""
        if isinstance(self.runner, Lanes):
            runs = (run for case in cases for run in (self._plain(case), *self._variants(case)))
            new = (run for run in runs if run.key not in self.done)
            self.runner.expect(run for run in new if not self.hangs.likely(run))

    def _plain(self, case: Case) -> Case:
        return case.without(*self.neutral)

    def _variants(self, case: Case) -> list[Case]:
        """Return the case with each of its neutral options set alone."""
        varied = ({name: value} for name, value in case.options.items() if name in self.neutral)
        return list(map(self._plain(case).with_options, varied))

    def shrinking(self, rule: str, cause: str, case: Case) -> Callable[[], bool]:
        """Begin to shrink a case with this finding. Return a test of whether its runs are spent."""
        most = self.runs + SHRINK_RUNS
        return lambda: self.runs >= most

    def again(self, case: Case) -> Trial:
        """Run the case once more, with nothing remembered."""
        return Trials(self.runner, self.fixed, self.rules).of(case)

    def _judge(self, case: Case) -> Trial:
        """Judge the case without its neutral options, then compare that with each of them set."""
        varied = [name for name in case.options if name in self.neutral]
        plain = self._plain(case)
        if len(varied) > 1:
            parts = list(map(self.of, self._variants(case)))
            return replace(
                parts[0],
                case=case,
                hung=any(part.hung for part in parts),
                verdicts={k: v for p in parts for k, v in p.verdicts.items()},
            )
        if not varied:
            return self._judge_plain(case)
        base = replace(self.of(plain), case=case)
        earlier = earlier_cases(case) if varied[0] == REUSED.name else []
        if base.crash or any(map(self.hangs.likely, earlier)):
            return base
        run = self._run(plain)
        variant = self._run(case)
        if self._ended_in_one_of(earlier, variant):
            return base
        found = self._softened(judge([Comparison(run, variant)], [self.neutral[varied[0]]]), run)
        return replace(base, hung=_hung(variant), verdicts=base.verdicts | found)

    def _judge_plain(self, case: Case) -> Trial:
        """Run and judge a case that has no neutral option."""
        run = self._run(case)
        first = run.observations[0]
        verdicts = judge(run, self.rules)
        if first.judges == "crashes" and not run.crash:
            verdicts = {"no-crash": []}  # With no batch to read, other rules would hold vacuously.
        if other := self._on_other_rows(run):
            for id, violations in judge([OtherRows(run, other)], self.rules).items():
                verdicts[id] = verdicts.get(id, []) + violations
        verdicts = self._softened(verdicts, run)
        self.obeyed |= {n for n, value in case.declared.items() if getattr(run.policy, n) == value}
        self.had_limit |= run.policy.max_length is not None
        if crash := run.crash:
            if crash.refusal:
                is_expected = self.spec.expects(crash, case) or run.is_empty
                cause = crash.cause if is_expected else UNEXPECTED + crash.cause
                verdicts[REFUSAL] = [Violation(cause, crash.message, warning=True)]
            return Trial(case, verdicts, crash=crash.message, hung=_hung(run))
        self.keys |= run.keys
        self.dense |= any(
            array.ndim > 2
            for seen in run.observations
            for batch in seen.collated
            for array in batch.arrays.values()
        )
        rows = (b.real.reshape(b.rows, b.width).sum(axis=1) for b in run.final.batches)
        reached = run.loading or any(len(batch.cells) > 1 for batch in run.batches)
        return Trial(
            case,
            verdicts,
            longest=max((int(counts.max(initial=0)) for counts in rows), default=0),
            real=bool(reached or first.chats or first.rollouts) and not run.is_empty,
            stopped=list(first.stopped.values()),
        )

    def _ended_in_one_of(self, earlier: list[Case], run: Run) -> bool:
        """True if the run died or hung just as one of the `earlier` calls does by itself.

        Such a run says nothing about what a collator remembers between calls.
        """
        if run.crash and (run.crash.cause == "died" or _hung(run)):
            for case in earlier:
                if self.of(case).crash == run.crash.message:
                    self.unexamined.append(case)
                    return True
        return False

    def _on_other_rows(self, run: Run) -> Run | None:
        """Run the same options on plain rows, to see if the output's keys depend on the rows.

        Return None if these keys are known to be the usual ones, or the plain rows cannot run.
        """
        spec = self.spec
        if run.crash or spec.slow or Observes.BATCHES not in spec.observes:
            return None
        # Keys may follow an option, but seldom a size.
        flags = {o.name: run.case.options.get(o.name) for o in spec.options if not o.size}
        usual = (run.keys, *flags.values())
        if usual in self._usual_keys or not any(len(batch.cells) for batch in run.batches):
            return None
        rows = tuple(plain_example(run.case.kind, completion=n) for n in (1, 4))
        plain = replace(run.case, examples=rows)
        if self.hangs.likely(plain) or (plain.key in self.done and self.done[plain.key].crash):
            return None
        if (other := self._run(plain)).crash:
            self.unexamined.append(self.of(plain).case)
            return None
        if other.keys == run.keys:
            self._usual_keys.add(usual)
        return other

    def _run(self, case: Case) -> Run:
        """Run the case, or return its recent run. Runs are large, so only a few are kept."""
        key = case.key
        if key not in self._recent:
            self.runs += 1
            if len(self._recent) > 8:
                del self._recent[next(iter(self._recent))]
            self._recent[key] = run = Run(case, self.runner.run(case), self.spec.per_token_keys)
            self.hangs.note(case, hung=_hung(run))
        return self._recent[key]

    def _softened(self, verdicts: Verdicts, run: Run) -> Verdicts:
        """Turn violations on empty or unusual input into warnings. A real fault shows elsewhere."""
        if not (run.is_empty or self.spec.is_unusual(run.case)):
            return verdicts
        return {id: [replace(v, warning=True) for v in found] for id, found in verdicts.items()}
