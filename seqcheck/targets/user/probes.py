"""Learns a collator's or a packer's conventions, by calling it on a few plain rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.fields import TOKENS, unnamed
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.options import CONTAINER, Option
from seqcheck.core.spec import Inputs, PerTokenKey
from seqcheck.targets.driver import Job
from seqcheck.targets.target import Target
from seqcheck.targets.user import keys, rows
from seqcheck.targets.user.collator import (
    KEY_OPTIONS,
    LONGEST_PROBE,
    CollatorDriver,
    CollatorOptions,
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
from seqcheck.trace.stage import Stage
from seqcheck.trace.vocabulary import FIRST_TRACED

Probe = Callable[[Case, Callable[[], Observation]], Observation]
"""Makes one probing call. If that call has killed a process before, it gives the crash instead."""
_MOST_PROBED_VALUES = 4
_MOST_COLUMNS = 24


class ProbedCollator(CollatorDriver):
    """A driver that learns its collator's conventions. Probes that crash are kept, as findings."""

    def __init__(self, target: Target, job: Job, probe: Probe | None) -> None:
        super().__init__(target, job)
        self._through: Probe | None = probe or (lambda _, call: call())
        self._crashes: list[tuple[Case, Crash, bool, RowForm]] = []
        self._per_token_keys: list[PerTokenKey] = []
        fixed, declared = self.spec.fix(job.settings)
        template = Case(examples=(), kind=self.kind, options=fixed, declared=declared)
        self._may_convert = CONTAINER.name not in {*fixed, *target.options}
        self._learn(template.without(CONTAINER.name), fixed.get(CONTAINER.name))
        self._through = None
        learned = self.learned
        options = self.spec.options
        if self._may_convert and learned.form.container != "list":
            only = replace(CONTAINER, choices=(learned.form.container,), open=True)
            options = tuple(only if each.name == only.name else each for each in options)
        values = self._values(template)
        ids = (*learned.seen_pads, values.get("pad_token_id"), values.get("eos_token_id"))
        self.spec = replace(
            self.spec,
            options=options,
            inputs=Inputs(
                kinds=(self.kind,),
                adds_eos=learned.adds_eos,
                empty_dataset=self.packs,
                # Each packed row is traced by itself, and a small limit makes many of a long one.
                longest_row=4_200 if self.packs else Inputs.longest_row,
                constants=constants_of(target.function, dict(target.options)),
                reserved_ids=tuple(
                    sorted({t for t in ids if type(t) is int and t >= FIRST_TRACED})
                ),
            ),
            per_token_keys=tuple(dict.fromkeys(self._per_token_keys)),
            readings=(*self.parameters.described(), *learned.form.described(), *self._read_as()),
        )
        crashed = [
            (self.spec.normalise(case), crash)
            for case, crash, lacked_eos, form in self._crashes
            # Some probes try input that this collator turns out not to be meant for.
            if form == learned.form
            and (learned.adds_eos or not lacked_eos)
            and all(_allowed(option, case, fixed) for option in self.spec.options)
        ]
        self.spec = replace(self.spec, crashed_probes=tuple(crashed))

    def observe(self, case: Case, rank: int = 0) -> Observation:
        if self._through is None:
            return super().observe(case, rank)
        seen = self._through(case, partial(super().observe, case, rank))
        if seen.crash and not seen.crash.refusal:
            self._crashes.append((case, seen.crash, self.learned.adds_eos, self.learned.form))
        return seen

    def _read_as(self) -> Iterator[str]:
        for key, name in self.learned.names.items():
            how = " (unshifted labels)" if (key, name) == ("tokens", "input_ids") else ""
            if key != name:
                yield f"{f'member {key}' if key.isdigit() else key} of the output as {name}{how}"

    def _shaped(self, prompt: int, completion: int, rejected: int) -> Example:
        rejected = rejected if self.kind == "preference" else 0
        return Example(prompt=prompt, completion=completion, rejected=rejected)

    def _learn(self, template: Case, container: Value) -> None:
        """Learn the form of the collator's rows, its key names, its pad id and whether it adds
        EOS."""
        if "max_length" in self.parameters:
            template = template.with_options({"max_length": DEFAULT_MAX_LENGTH})
        form = self.learned.form
        case = self._find_form(replace(form, container=str(container or form.container)), template)
        if case is None:
            return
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
        eos = CollatorOptions.of(values).eos_token_id
        for token, count in surplus.most_common(2):
            if count > len(source.sequences):
                learned.pads_with_eos |= token == eos
                learned.seen_pads += () if token == eos else (token,)
        if isinstance(eos, int):
            # A packer may give nothing until it has filled a row.
            long = (self._shaped(2, LONGEST_PROBE - 2, 3),) * (6 if self.packs else 1)
            learned.adds_eos = True
            learned.adds_eos = self._ends_in(eos, replace(case, examples=long))
            if "max_length" in self.parameters and not self.packs:
                cut: dict[str, Value] = {"max_length": 4, "truncation_mode": "keep_start"}
                cut_case = replace(case, examples=long).with_options(cut)
                learned.keeps_eos = learned.adds_eos and self._ends_in(eos, cut_case)

    def _find_form(self, first: RowForm, template: Case) -> Case | None:
        """Find a form of rows from which the collator makes a readable batch.

        Return the case that gave that batch. Return None if the collator crashes by its own fault,
        or gives nothing.
        """
        case, seen = self._try(first, template)
        taken = self.learned
        call = self.call()
        crash = seen.crash
        has_raised = crash and crash.error not in ("", "TimeoutError") and not crash.refusal
        # A packer that goes through a dict's keys for tokens may never fill a row.
        if not (seen.collated or has_raised or (self.packs and not crash)):
            return None
        problem = self._unreadable(seen) if seen.collated else None
        if seen.collated and not problem:
            if "prompt_ids" in dict(taken.form.columns).values() and not self._is_right(case, seen):
                apart = self._try(replace(taken.form, whole_sides=False), template)
                self.learned = self.learned if self._is_right(*apart) else taken
            return case
        lacking: CannotCheck | None = None
        for form in taken.form.others(packs=self.packs):
            if self.target.prepare or not (self._may_convert or form.container == first.container):
                continue
            try:
                case, other = self._try(form, template)
                # What a tuple's members mean is a guess, unless the batch comes out right.
                is_guess = len(form.columns) > len(first.columns) + 1 and form.type == "tuple"
                is_read = other.collated and not self._unreadable(other)
                if is_read and (not is_guess or self._is_right(case, other)):
                    return case
            except CannotCheck as error:
                if (
                    form.type == "dict"
                ):  # The collator took this form, but read a key that it lacks.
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

    def _try(self, form: RowForm, template: Case) -> tuple[Case, Observation]:
        """Call the collator on rows of this form, and learn the names of its output's keys.

        Any key that the collator asks for is added to the rows.
        """
        case, seen = self._first_output(form, template)
        while seen.crash and (key := seen.crash.missing_key) and len(form.columns) < _MOST_COLUMNS:
            asks = seen.crash.error == ("AttributeError" if form.type == "object" else "KeyError")
            if not asks or form.type == "tuple" or key in form.holds or key.isdigit():
                break
            call = self.call()
            content = rows.content_of(key, self.kind)
            case, then = self._first_output(form.with_key(key, content or "length"), template)
            if then.crash and then.crash.missing_key == key:  # The key is not one of a row's.
                return self._first_output(form, template)
            if content is None:
                raise self._lacks(key, call)
            form = self.learned.form
            seen = then
        if not seen.collated:
            return case, seen
        names = keys.learn(seen.collated[0], Source(case, seen.encoding, seen.policy))
        declared = {
            str(case.options[n]): role for n, role in KEY_OPTIONS.items() if n in case.options
        }
        if absent := declared.keys() - seen.collated[0].keys:
            raise unknown("output key", min(absent), seen.collated[0].keys)
        names = {key: name for key, name in names.items() if name not in declared.values()}
        self.learned.names = names | declared
        return case, self.observe(case) if self.learned.names else seen

    def _first_output(self, form: RowForm, template: Case) -> tuple[Case, Observation]:
        self.learned = Conventions(form)
        short = self._shaped(1, 2, 1)
        long = self._shaped(2, LONGEST_PROBE - 2, 3)
        for examples in ((short, long) * (4 if self.packs else 1), (long, long), (short,)):
            seen = self.observe(case := replace(template, examples=examples))
            if seen.collated:
                break
        return case, seen

    def _lacks(self, key: str, call: str) -> CannotCheck:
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
        """Find which unknown output keys have a value for each token, from rows of three
        lengths."""
        snapshots = []
        # The last is long, so that padding to a multiple or to the limit gives another width.
        for count, prompt, completion in ((2, 2, 12), (2, 4, 5), (3, 100, 203)):
            row = self._shaped(prompt, completion, completion)
            if row.length > DEFAULT_MAX_LENGTH and "max_length" in self.parameters:
                case = case.with_options({"max_length": 320})
            snapshots += self.observe(replace(case, examples=(row,) * count)).collated[:1]
            if not snapshots or not unnamed(snapshots[0].keys):
                return
        if len(snapshots) > 1:
            self._per_token_keys += keys.per_token(snapshots, fewer=5)

    def _grids(self, case: Case) -> list[Fields]:
        seen = self.observe(case)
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
