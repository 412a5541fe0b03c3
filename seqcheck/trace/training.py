"""An observed training job, ready to be judged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array, Headers
from seqcheck.core.policy import Policy
from seqcheck.core.step import FULL_PRECISION, Absent, Labelled, Step, Tolerance
from seqcheck.trace import observed_passes
from seqcheck.trace.batch import Batch
from seqcheck.trace.combination import Combination
from seqcheck.trace.events import Job, Samples, unpacked
from seqcheck.trace.passes import UNKNOWN, Pass
from seqcheck.trace.replicas import Copy
from seqcheck.trace.run import Run
from seqcheck.trace.sequence_shards import joined_rows, with_rows_first
from seqcheck.trace.source import Source
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import Context, UntracedBatch
from seqcheck.trace.vocabulary import EOS
from seqcheck.trace.windows import Window, Windows

LARGEST_ERROR = 0.05
"""A weight that may be off by more than this share is not judged."""
OWN_WEIGHTS = "each target has a weight of its own, as in a focal loss or DFT"
BOTH_SIGNS = "the weights have both signs, as in preference training or RL"


def as_share(weight: float) -> str:
    if not np.isfinite(weight):
        return "?"
    if not 1e-9 < abs(weight) < 0.75:
        return f"{round(weight, 6) + 0:.3g}"
    return f"{'-' if weight < 0 else ''}1/{float(f'{1 / abs(weight):.3g}'):g}"


@dataclass
class MicroBatch:
    """A forward pass, as a batch. Arrays are flat, as a batch's are."""

    seen: Pass
    batch: Batch
    step: int
    """Counted from 1."""

    @cached_property
    def live(self) -> Array:
        """Whether a gradient reached each cell."""
        return self.seen.live.ravel()

    @cached_property
    def documents(self) -> Array:
        """The number of each cell's document, or -1 for padding."""
        batch = self.batch
        if isinstance(batch, TracedBatch):
            starts = batch.starts
        else:
            assert isinstance(batch, UntracedBatch)
            firsts = batch.row_starts if batch.policy.cross_documents else batch.segments
            starts = np.isin(np.arange(batch.tokens.size), firsts)
        return np.where(batch.padding, -1, np.cumsum(starts) - 1)

    @property
    def starts(self) -> Array:
        """Whether each cell is the first of a document, or of some padding that follows one."""
        return np.asarray(np.diff(self.documents, prepend=-1) != 0)

    @cached_property
    def examples(self) -> list[int]:
        """The generated records that it holds, each as often as it does."""
        if not isinstance(self.batch, TracedBatch):
            return []
        source = self.batch.source
        origins = self.batch.origin[self.batch.origin >= 0]
        held, counts = np.unique(origins[~source.special[origins]], return_counts=True)
        numbers = source.sequence_of[held]
        return [
            source.sequences[number].example
            for number in np.unique(numbers).tolist()
            if source.sequences[number].side != "rejected"
            for _ in range(counts[numbers == number].max())
        ]

    def origins(self, source: Source) -> list[int]:
        """Return the generated records' tokens among its inputs, each as often as it holds them."""
        origins = source.origin(self.seen.tokens)
        return [int(origin) for origin in origins[origins >= 0]]

    @property
    def own_weights(self) -> Array:
        """Each cell's weight in the loss that this rank computed."""
        return self.weights(Combination(dict.fromkeys(self.seen.weights, 1.0)))

    def weights(self, combination: Combination) -> Array:
        """Return each cell's weight in the update, or NaN where that is in doubt."""
        factors = combination.factors
        parts = [each * factors.get(key, np.nan) for key, each in self.seen.weights.items()]
        unsure = (self.seen.errors > LARGEST_ERROR) | (self.seen.targets == UNKNOWN)
        return np.where(self.live, np.where(unsure, np.nan, sum(parts)).ravel(), 0)


@dataclass(frozen=True, kw_only=True)
class ObservedStep(Step):
    """A `Step` of a running job. Beside the usual parts it keeps what the observer saw."""

    window: Window
    batches: list[MicroBatch]
    combination: Combination
    label_weights: Array
    """The weights of its labels, in the order of its micro-batches."""
    is_half: bool
    doubt: str
    """Why its weights are not known, or an empty string."""


def _step(window: Window, batches: list[MicroBatch]) -> ObservedStep:
    combination = window.combination
    documents = []
    weights = []
    of_labels = []
    for place, each in enumerate(batches):
        applied = each.weights(combination)
        of_labels.append(applied[each.live])
        for document in np.unique(each.documents[each.documents >= 0]):
            cells = np.flatnonzero(each.documents == document)
            name = f"the document that starts at {each.batch.name(cells[0])}"
            labels = each.seen.targets.ravel()[cells]
            tokens = each.batch.tokens[cells]
            documents.append(Labelled(name, each.seen.rank, place, tokens, labels))
            weights.append(applied[cells])
    label_weights = np.concatenate(of_labels)
    doubt = "" if label_weights.size else "it has no target"
    if np.isnan(label_weights).sum() > len(label_weights) / 2:
        doubt = combination.doubt or "the model is too sure of its targets to show a weight"
    doubt = next((each.doubt for each in window.passes if each.doubt), doubt)
    why_not = doubt or combination.fault
    unread = not all(each.is_decoded for each in window.passes)
    is_half = any(each.is_half for each in window.passes)
    return ObservedStep(
        number=window.number,
        tolerance=Tolerance(0.05, 0.02) if is_half else FULL_PRECISION,
        documents=Absent("the labels could not be read") if unread else tuple(documents),
        weights=Absent(why_not) if why_not or unread else tuple(weights),
        window=window,
        batches=batches,
        combination=combination,
        label_weights=label_weights,
        is_half=is_half,
        doubt=doubt,
    )


def is_dropped(seen: Pass, window: Window) -> bool:
    """True if a pass's gradient had gone by the time of the step, on some stage at least."""
    combination = window.combination
    if not combination.factors or seen.dtype == "float16":
        return False  # A loss scaler drops the steps that overflow.
    gone = {
        key for key in seen.backwards if abs(combination.factors[key]) <= 1e-3 * combination.scale
    }
    by_rank = [{key for key in seen.backwards if key.rank == each.rank} for each in gone]
    return any(own <= gone for own in by_rank)


@dataclass(frozen=True)
class Slope:
    """How the loss changed when some parameters were moved, and what their gradient promised."""

    step: int
    copies: list[Copy]
    promised: float
    found: float
    noise: float

    @property
    def error(self) -> float:
        """The difference, as a share of the larger change. It is positive if more was promised."""
        larger = max(self.promised, self.found, key=abs)
        return (self.promised - self.found) / larger if larger else 0.0

    @property
    def is_right(self) -> bool:
        return abs(self.promised - self.found) <= self.noise


@dataclass(frozen=True, kw_only=True)
class Intent:
    """What the user's settings say of a job, beside its policy."""

    attention_window: int | None = None
    rows_per_step: int | None = None
    has_any_loss: bool = False
    """The user said `loss=any`, and it was not merely implied."""
    may_choose_its_mean: bool = False
    """A usual mean, other than the declared one, only warns."""
    has_template: bool = False
    """A real chat template may put tokens of its own at the start of an answer."""
    steps: int | None = None
    """The steps after which it may stop."""


class Training:
    """One job of a command: its steps, its micro-batches and its layout.

    `source` has the generated records, which the job may or may not have trained on. `whole` says
    that the command ran to its own end, so that a record or a step which is missing is a fault.
    In a search, `first_run` is the command's job on the first records, which are many.
    """

    def __init__(
        self,
        job: Job,
        policy: Policy,
        source: Source | None = None,
        *,
        named: bool = False,
        whole: bool = True,
        intent: Intent = Intent(),
        first_run: "Training | None" = None,
    ) -> None:
        self.job = job
        self.intent = intent
        self.named = named
        self.first_run = first_run
        self.source: Source | None
        self.headers: Headers = first_run.headers if first_run else {}
        self.is_followed = False
        """The command goes on to another job."""
        self.earlier_steps: list[ObservedStep] = []
        """The steps of other jobs that led to the weights which it starts from."""
        self.policy = policy
        self.whole = whole
        self.unseen = sorted(set(range(job[0].world)) - {process.rank for process in job})
        self.windows = Windows(job)
        self.replicas = self.windows.replicas
        self.slopes: list[Slope] = []
        """The outcomes of reruns in which the weights were moved."""
        self.rerun_steps = 0
        """How many of its first steps were run again."""
        self.rerun_doubts: dict[str, str] = {}
        """For `attention` and `gradient`, why reruns could not tell."""
        windows = self.windows.all
        for window in windows:
            window.combination = window.combination.given_drifts(self.windows.history.drifts)
        self.may_stop = (
            not whole or sum(w.is_applied or w.is_skipped for w in windows) == intent.steps
        )
        """Whether it may end with records unread."""
        steps = with_rows_first([window.passes for window in windows])

        def holds_records(steps: list[list[Pass]]) -> bool:
            passes = [each for step in steps for each in step]
            return bool(source and observed_passes.holds_records(passes, source, named=named))

        is_traced = holds_records(steps)
        steps = self._with_layout(steps, consecutive_ids=is_traced)
        # A striped shard shows no record until it has been joined.
        is_traced = (
            bool(first_run.source and any(steps))
            if first_run
            else is_traced or holds_records(steps)
        )
        source = self.source = source if is_traced else None
        self._drop_warm_up(steps)
        passes = [each for step in steps for each in step]
        if (
            source
            and policy.splits
            and not any(EOS in p.tokens or EOS in p.targets for p in passes)
        ):
            # That is a fault of its own, and the stream is otherwise judged as it is.
            unended = replace(source.encoding, eos_token_id=None, adds_eos=False)
            source = self.source = Source(source.case, unended, policy)
        has_fp8 = any(each.has_fp8 for each in passes)
        has_attention = any(each.has_attention for each in passes)
        for each in passes:  # The observer watches functions only in the first few.
            each.has_fp8 = has_fp8
            each.has_attention = has_attention
            each.window = intent.attention_window or each.window
        self.excerpts: list[tuple[Run, list[Pass]]] = []
        context = Context(policy=policy, sharded=False, attention=None)
        untraced = (observed_passes.untraced(each, context) for each in passes)
        batches = iter(list(self._traced(passes, source) if source else untraced))
        self.steps = []
        for window, own in zip(windows, steps, strict=True):
            window.passes = own
            self._excuse_if_cut_short(window)
            if own:
                micro_batches = [MicroBatch(each, next(batches), window.number) for each in own]
                self.steps.append(_step(window, micro_batches))
        self.batches = [each for step in self.steps for each in step.batches]

    def _with_layout(self, steps: list[list[Pass]], *, consecutive_ids: bool) -> list[list[Pass]]:
        """Work the layout out, and return the passes with their sequence shards joined."""
        places = self.replicas.places
        pp, tp = (1 + max(axis) for axis in zip(*places.values(), strict=True))
        firsts = [rank for rank, place in places.items() if not any(place)]
        steps, cut = joined_rows(steps, firsts, consecutive_ids)
        self.data_ranks = max(self.job[0].world // (pp * tp), 1)
        dp = max(self.data_ranks // max(cut.values(), default=1), 1)
        self.layout = Layout(dp=dp, tp=tp, pp=pp, **cut)
        return steps

    def _drop_warm_up(self, steps: list[list[Pass]]) -> None:
        """Leave out the first step's passes whose gradient is thrown away, as a trial run's is.

        They stay, as a fault, if they hold records that the step then lacks. On other data they
        stay if the next step loses some too.
        """
        thrown = [
            [p for p in own if is_dropped(p, w)]
            for w, own in zip(self.windows.all, steps, strict=True)
        ]
        if not thrown or len(thrown[0]) == len(steps[0]):
            return
        kept = [each for each in steps[0] if not any(each is other for other in thrown[0])]
        if self.source:
            trained = np.concatenate([each.tokens.ravel() for each in kept])
            lost = [each for each in thrown[0] if not np.isin(each.tokens, trained).all()]
            is_fault = observed_passes.holds_records(lost, self.source, named=True)
        else:
            is_fault = len(steps) < 2 or not steps[1] or bool(thrown[1])
        steps[0] = steps[0] if is_fault else kept

    def _traced(self, passes: list[Pass], source: Source) -> Iterator[Batch]:
        observed_passes.tidied(passes, source)
        observed_passes.without_fillers(passes, source)
        learnt = observed_passes.headers_in(passes, source, in_answers=self.intent.has_template)
        self.headers = {**self.headers, **learnt}
        encoding = replace(source.encoding, headers=self.headers)
        for stretch in observed_passes.excerpts(passes, source):
            run = observed_passes.traced(stretch, source.case, encoding, self.policy)
            self.excerpts.append((run, stretch))
            yield from run.final.batches

    def _excuse_if_cut_short(self, window: Window) -> None:
        if window.combination.fault == "never applied":
            # A step by hand shows at the next forward pass, or as the process exits.
            by_hand = any(each.is_by_hand for each in self.windows.all)
            exited = all(process.all("finished") for process in self.job)
            if not self.whole or (not exited and (by_hand or window.number == 1)):
                window.combination = Combination(doubt="no optimizer step was seen after it")

    def rescale(self, step: ObservedStep, scale: float) -> None:
        """Give a step's factors the size that they have when nothing clips its gradient."""
        combination = step.combination
        factors = {key: f * scale / combination.scale for key, f in combination.factors.items()}
        combination = replace(combination, factors=factors, knows_scale=True)
        at = next(n for n, each in enumerate(self.steps) if each is step)
        self.steps[at] = _step(replace(step.window, combination=combination), step.batches)

    @cached_property
    def evaluations(self) -> dict[int, set[int]]:
        """By the step that followed, the ids that the model was given outside training."""
        tables = {(each.seen.rank, each.seen.table) for each in self.batches}
        found: dict[int, set[int]] = {}
        for process in self.job:
            for event in process.all("evaluated"):
                if (process.rank, event["table"]) in tables:
                    found.setdefault(event["before"], set()).update(event["ids"])
        return found

    def _checksums(self) -> Iterator[tuple[int, set[tuple[str, int]]]]:
        """Yield each number of steps taken, with the checksums of the first rank's weights then."""
        for event in self.job[0].of_steps():
            if event.get("checksums"):
                yield event["step"] - 1, set(event["checksums"].items())

    def resume(self, earlier: "Training") -> bool:
        """Take an earlier job's steps as its past, if it starts from weights that they gave."""
        earlier.is_followed = True
        start = next(self._checksums(), (0, set()))[1]
        theirs = dict(earlier._checksums())
        trained = start - theirs.get(0, start)
        # After a step at a learning rate of 0, the weights are those of the step before.
        taken = [count for count, own in theirs.items() if 2 * len(trained & own) > len(trained)]
        if taken:
            own = [step for step in earlier.steps if step.number <= taken[-1]]
            self.earlier_steps = [*earlier.earlier_steps, *own]
            earlier.may_stop = True
        return bool(taken)

    @property
    def first_weights(self) -> Samples:
        """Samples of the first rank's parameters, as the first forward pass used them."""
        held = self.job[0].parameters.items()
        return {name: unpacked(facts["values"]) for name, facts in held if facts.get("values")}

    @cached_property
    def unknown_loss(self) -> str:
        """Why the weights cannot be judged against a mean cross-entropy, or an empty string."""
        if self.policy.loss == "any":
            return "loss=any expects nothing of the weights"
        grids = [grid for each in self.batches for grid in each.seen.weights.values()]
        if any((grid < 0).any() for grid in grids) and any((grid > 0).any() for grid in grids):
            return BOTH_SIGNS
        spread = []
        for step in self.steps:
            for each in step.batches:
                weights = each.weights(step.combination)
                known = np.isfinite(weights) & (weights != 0)
                for document in np.unique(each.documents[known]):
                    own = abs(weights[known & (each.documents == document)])
                    if len(own) > 4:
                        spread.append(len(np.unique(np.round(np.log(own) / 0.1))) > 3)
        if 2 * sum(spread) > len(spread):
            return OWN_WEIGHTS
        return ""


@dataclass(frozen=True)
class Splits:
    """Two jobs that should differ only in how they split their rows."""

    one: Training
    other: Training
    names: tuple[str, str]
