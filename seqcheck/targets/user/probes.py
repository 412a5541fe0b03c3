"""Learns a collator's or a packer's conventions, by calling it on a few plain rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.fields import TOKENS, unnamed
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.options import CONTAINER, Option
from seqcheck.core.spec import Inputs, PerTokenKey, TargetSpec
from seqcheck.targets.driver import Job
from seqcheck.targets.target import Target
from seqcheck.targets.user import outputs, rows
from seqcheck.targets.user.collator import (
    KEY_ROLES,
    LONGEST_PROBE,
    CollatorDriver,
    Conventions,
)
from seqcheck.targets.user.constants import constants_of
from seqcheck.targets.user.parameters import (
    DEFAULT_MAX_LENGTH,
    is_wrong_call,
    wrong_call,
)
from seqcheck.targets.user.rows import RowForm
from seqcheck.trace.grid import Fields, Misaligned, read
from seqcheck.trace.source import Source
from seqcheck.trace.traced import Stage
from seqcheck.trace.vocabulary import FIRST_TRACED

Probe = Callable[[Case, Callable[[], Observation]], Observation]
"""Makes one probing call. If that call has killed a process before, it gives the crash instead."""
_MOST_PROBED_VALUES = 4
_MOST_COLUMNS = 24


class ProbedCollator(CollatorDriver):
    """A driver that learns its collator's conventions. Probes that crash are kept, as findings."""

    def __init__(self, target: Target, job: Job, probe: Probe | None) -> None:
        super().__init__(target, job)
        self._through: Probe = probe or (lambda _, call: call())
        self._crashes: list[tuple[Case, Crash, bool, RowForm]] = []
        """Each probe that crashed, with whether its rows lacked EOS, and the rows' form."""
        self._per_token_keys: list[PerTokenKey] = []
        self._long = self._shaped(2, LONGEST_PROBE - 2, 3)
        fixed, declared = self.spec.fix(job.settings)
        template = Case(examples=(), kind=self.kind, options=fixed, declared=declared)
        self._may_convert = "container" not in {*fixed, *target.options}
        """True if the user has not chosen the rows' container, so probes may try the others."""
        self._template = template.without("container")
        """What every probe has besides its examples: the user's settings, and room for the rows."""
        if "max_length" in self.parameters:
            self._template = self._template.with_options({"max_length": DEFAULT_MAX_LENGTH})
        if case := self._find_form():
            self._learn(case)
        learned = self.learned
        options = self.spec.options
        if self._may_convert and learned.form.container != "list":
            only = replace(CONTAINER, choices=(learned.form.container,), open=True)
            options = tuple(only if each.name == only.name else each for each in options)
        values = self._values(template)
        ids = {*learned.seen_pads, values.get("pad_token_id"), values.get("eos_token_id")}
        self.spec = TargetSpec(
            options=options,
            inputs=Inputs(
                kinds=(self.kind,),
                adds_eos=learned.adds_eos,
                empty_dataset=self.packs,
                # Each packed row is traced by itself, and a small limit makes many of a long one.
                longest_row=4_200 if self.packs else Inputs.longest_row,
                constants=constants_of(target.function, dict(target.options)),
                reserved_ids=tuple(sorted(t for t in ids if type(t) is int and t >= FIRST_TRACED)),
            ),
            per_token_keys=tuple(dict.fromkeys(self._per_token_keys)),
            readings=(*self.parameters.described(), *learned.form.described(), *self._read_as()),
        )
        crashed = tuple(
            (self.spec.normalise(case), crash)
            for case, crash, lacked_eos, form in self._crashes
            # Some probes try input that this collator turns out not to be meant for.
            if form == learned.form
            and (learned.adds_eos or not lacked_eos)
            and all(_allowed(option, case, fixed) for option in options)
        )
        self.spec = replace(self.spec, crashed_probes=crashed)

    def _probe(self, case: Case) -> Observation:
        """Observe a case while learning, and keep its crash, if any."""
        seen = self._through(case, lambda: self.observe(case))
        if seen.crash and not seen.crash.refusal:
            self._crashes.append((case, seen.crash, self.learned.adds_eos, self.learned.form))
        return seen

    def _read_as(self) -> Iterator[str]:
        """Yield a phrase for each key of the output that is read under another name."""
        for key, name in self.learned.names.items():
            how = " (unshifted labels)" if (key, name) == ("tokens", "input_ids") else ""
            if key != name:
                yield f"{f'member {key}' if key.isdigit() else key} of the output as {name}{how}"

    def _shaped(self, prompt: int, completion: int, rejected: int) -> Example:
        rejected = rejected if self.kind == "preference" else 0
        return Example(prompt=prompt, completion=completion, rejected=rejected)

    def _learn(self, case: Case) -> None:
        """Learn the per-token keys, the pad id and the handling of EOS, from a case that works."""
        self._find_per_token_keys(case)
        for own in self.spec.options:  # A key may come with an option.
            if own.name in self.target.options and own.name not in case.options:
                for value in own.choices[1:_MOST_PROBED_VALUES]:
                    self._find_per_token_keys(case.with_options({own.name: value}))
        learned = self.learned
        grids = self._grids(case)
        learned.batched_keys = {key for g in grids if len(g.tokens) > 1 for key in g.shapes}
        values = self._values(case)
        source = Source(case, self.encoding(values), self.target.policy)
        surplus = Counter(token for grid in grids for token in grid.tokens.ravel().tolist())
        surplus.subtract(source.tokens.tolist())
        eos = values.get("eos_token_id")
        for token, count in surplus.most_common(2):
            if count <= len(source.sequences):
                break  # One more of a token in each row may be an added EOS, and not padding.
            if token == eos:
                learned.pads_with_eos = True
            else:
                learned.seen_pads += (token,)
        if isinstance(eos, int):
            # A packer may give nothing until it has filled a row.
            case = replace(case, examples=(self._long,) * (6 if self.packs else 1))
            learned.adds_eos = True  # The next probe's rows must lack EOS.
            learned.adds_eos = self._ends_in(eos, case)
            if learned.adds_eos and "max_length" in self.parameters and not self.packs:
                cut = case.with_options({"max_length": 4, "truncation_mode": "keep_start"})
                learned.keeps_eos = self._ends_in(eos, cut)

    def _find_form(self) -> Case | None:
        """Find a form of rows from which the collator makes a readable batch.

        Return the case that gave that batch. Return None if the collator crashes by its own fault,
        or gives nothing.
        """
        first = self.learned.form
        case, seen = self._try(first)
        taken = self.learned
        call = self.call()
        crash = seen.crash
        has_raised = crash and crash.error not in ("", "TimeoutError") and not crash.refusal
        # A packer that goes through a dict's keys for tokens may never fill a row.
        if not (seen.collated or has_raised or (self.packs and not crash)):
            return None
        problem = self._unreadable(seen) if seen.collated else None
        if seen.collated and not problem:
            # A collator that asks for the prompt may want a pair's sides without it.
            if "prompt_ids" in dict(taken.form.columns).values() and not self._is_right(case, seen):
                apart = self._try(replace(taken.form, whole_sides=False))
                if not self._is_right(*apart):
                    self.learned = taken
            return case
        lacking: CannotCheck | None = None
        for form in taken.form.others(packs=self.packs):
            if self.target.prepare or not (self._may_convert or form.container == first.container):
                continue
            try:
                case, other = self._try(form)
                # What a tuple's members mean is a guess, unless the batch comes out right.
                is_guess = len(form.columns) > len(first.columns) + 1 and form.type == "tuple"
                is_read = other.collated and not self._unreadable(other)
                if is_read and (not is_guess or self._is_right(case, other)):
                    return case
            except CannotCheck as error:
                # The collator took this form, but read a key that the rows lack.
                if form.type == "dict":
                    lacking = lacking or error
        self.learned = taken
        if lacking and crash and is_wrong_call(crash):
            raise lacking
        if problem:
            raise CannotCheck(f"{problem}\nThe call was: {call}")
        if crash is None or not is_wrong_call(crash):
            return None
        advice = (
            "Say what else its rows hold with --set row.KEY=input_ids and the like, that they are "
            "tuples with --set row=input_ids,labels, or what a parameter is with --set NAME=VALUE."
        )
        raise wrong_call(call, crash, advice)

    def _try(self, form: RowForm) -> tuple[Case, Observation]:
        """Call the collator on rows of this form, and learn the names of its output's keys.

        Any key that the collator asks for is added to the rows.
        """
        case, seen = self._first_output(form)
        while seen.crash and len(form.columns) < _MOST_COLUMNS:
            key = seen.crash.missing_key
            asks = seen.crash.error == ("AttributeError" if form.type == "object" else "KeyError")
            if not (asks and key) or form.type == "tuple" or key in form.holds or key.isdigit():
                break
            call = self.call()
            content = rows.content_of(key, self.kind)
            case, then = self._first_output(form.with_key(key, content or "length"))
            if then.crash and then.crash.missing_key == key:  # The key is not one of a row's.
                return self._first_output(form)
            if content is None:
                raise self._lacks(key, call)
            form = self.learned.form
            seen = then
        if not seen.collated:
            return case, seen
        batch = seen.collated[0]
        names = outputs.usual_names(batch, Source(case, seen.encoding, seen.policy))
        declared = {
            str(case.options[f"{role}_key"]): role
            for role in KEY_ROLES
            if f"{role}_key" in case.options
        }
        if absent := declared.keys() - batch.keys:
            raise unknown("output key", min(absent), batch.keys)
        names = {key: name for key, name in names.items() if name not in declared.values()}
        self.learned.names = names | declared
        return case, self._probe(case) if self.learned.names else seen

    def _first_output(self, form: RowForm) -> tuple[Case, Observation]:
        """Forget what was learned, and try plain cases in this form until one gives a batch."""
        self.learned = Conventions(form)
        short = self._shaped(1, 2, 1)
        long = self._long
        for examples in ((short, long) * (4 if self.packs else 1), (long, long), (short,)):
            case = replace(self._template, examples=examples)
            seen = self._probe(case)
            if seen.collated:
                break
        return case, seen

    def _lacks(self, key: str, call: str) -> CannotCheck:
        """Return the error for a collator that reads a key of unknown meaning from its rows."""
        other = "sft" if self.kind == "preference" else "preference"
        if rows.content_of(key, other) and not self.packs:  # type: ignore[arg-type]
            advice = f"It seems to take {other} rows: pass --kind {other}."
        else:
            first, *others = rows.contents(self.kind)
            advice = (
                f"Say what it holds: --set row.{key}={first}. In place of {first}, that may be a "
                f"constant, or {', '.join(others)}."
            )
        return CannotCheck(
            f"{self.parameters.name} reads the key {key!r}, which seqcheck's rows lack. {advice}\n"
            f"The call was: {call}"
        )

    def _unreadable(self, seen: Observation) -> str | None:
        """Return why the batch's tokens or labels cannot be found, or None if they can."""
        snapshot = seen.collated[0]
        shown = ", ".join([*snapshot.arrays, *snapshot.unreadable]) or "none"
        if not any(key.endswith(TOKENS.keys) for key in snapshot.keys):
            return (
                f"No key of the output holds the tokens. Keys seen: {shown}. "
                "Declare the one that does: --set input_ids_key=NAME."
            )
        with suppress(Misaligned):
            grid, *_ = read(snapshot, seen.policy)
            if self.kind == "sft" and not (self.packs or grid.problems) and grid.predicts is None:
                return (
                    f"No key of the output says which tokens are targets. Keys seen: {shown}. "
                    "Declare the one that does: --set labels_key=NAME, --set "
                    "shift_labels_key=NAME, --set loss_mask_key=NAME or --set "
                    "prompt_lengths_key=NAME."
                )
        return None

    def _is_right(self, case: Case, seen: Observation) -> bool:
        """Return whether no token is repeated or foreign, and the labels are the expected ones."""
        stage = Stage("", [seen.collated], Source(case, seen.encoding, seen.policy))
        return bool(stage.seen.max() == 1 and stage.seen.mean() > 0.8) and all(
            not batch.strays.size
            and (not batch.has_targets or (batch.predicts == batch.expected).all())
            for batch in stage.batches
        )

    def _find_per_token_keys(self, case: Case) -> None:
        """Note the unknown output keys that grow with the tokens, from rows of three lengths."""
        snapshots = []
        # The last is long, so that padding to a multiple or to the limit gives another width.
        for count, prompt, completion in ((2, 2, 12), (2, 4, 5), (3, 100, 203)):
            row = self._shaped(prompt, completion, completion)
            if row.length > DEFAULT_MAX_LENGTH and "max_length" in self.parameters:
                case = case.with_options({"max_length": 320})
            snapshots += self._probe(replace(case, examples=(row,) * count)).collated[:1]
            if not snapshots or not unnamed(snapshots[0].keys):
                return
        if len(snapshots) > 1:
            self._per_token_keys += outputs.per_token(snapshots, fewer=5)

    def _grids(self, case: Case) -> list[Fields]:
        """Probe the case, and return the fields of each batch that can be read."""
        seen = self._probe(case)
        grids = []
        for snapshot in seen.collated:
            with suppress(Misaligned):
                grids += read(snapshot, seen.policy)
        return grids

    def _ends_in(self, eos: int, case: Case) -> bool:
        """Return whether an example's last token is followed by an EOS that is not padding."""
        grids = self._grids(case)
        if not grids:
            return False
        grid = grids[0]
        tokens = grid.tokens[0]
        ordinary = (tokens >= FIRST_TRACED) & ~np.isin(tokens, (eos, *self.learned.seen_pads))
        for column in np.flatnonzero(ordinary & ~np.append(ordinary[1:], False)) + 1:
            scored = grid.predicts is not None and grid.predicts[0, column - 1] == eos
            is_there = tokens[column : column + 1].tolist() == [eos]
            shown = is_there and grid.mask is not None and grid.mask[0, column]
            between = is_there and ordinary[column + 1 : column + 2].any()
            if shown or between or (scored and (grid.mask is None or grid.shifted)):
                return True
        return False


def _allowed(option: Option, case: Case, fixed: Mapping[str, Value]) -> bool:
    """Return whether the search could have given the option the value that it has in the case."""
    value = case.options.get(option.name, option.default)
    if option.name in fixed:
        return value == fixed[option.name]
    return option.size or value in option.choices
