"""Drives a user's collate function, class or factory, with no adapter."""

import inspect
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from seqcheck.core.case import Case, Example, Kind, Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.fields import unnamed
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.core.options import CONTAINER, PAD_TOKEN_ID, Option, Options, flag, like, option
from seqcheck.core.spec import Inputs, PerTokenKey, TargetSpec
from seqcheck.targets.calls import CALL_OPTIONS, Collate, observe_call
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.stopwatch import counted
from seqcheck.targets.target import Target
from seqcheck.targets.user import keys
from seqcheck.targets.user.constants import constants_of
from seqcheck.targets.user.libraries import imported_versions, uses_torch
from seqcheck.targets.user.parameters import (
    DEFAULT_MAX_LENGTH,
    FILLED,
    Parameters,
    arguments,
    definition_of,
    policy_of,
)
from seqcheck.trace.grid import Fields, Misaligned, read
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

KEY_OPTIONS = {f"{role}_key": role for role in ("input_ids", "labels", "shift_labels", "loss_mask")}
DERIVED_COLUMN = re.compile(
    r"(prompt|chosen|rejected)_(input_ids|labels|attention_mask)|attention_mask|position_ids|length"
)
"""Columns that a dataset often works out from its tokens, and that generated rows lack."""
_MOST_PROBED_VALUES = 4


@dataclass(frozen=True, kw_only=True)
class CollatorOptions(Options):
    """The options that the driver reads. The collator's own parameters are passed on by name."""

    pad_token_id: int | str = like(PAD_TOKEN_ID)
    eos_token_id: int | None = option(None, size=True)
    ends_with_eos: bool | None = option(None)
    """None if the collator takes no pad id, or is told the end token."""


class CollatorDriver:
    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.kind: Kind = "preference" if target.kind == "preference" else "sft"
        self.is_factory = _is_factory(target, job)
        self.parameters = Parameters(target.function, given=0 if self.is_factory else 1)
        self.parameters.require({*FILLED, *target.options, *job.settings})
        self.spec = TargetSpec(options=self._options(job), inputs=Inputs(kinds=(self.kind,)))
        self.names: dict[str, str] = {}
        self.batched_keys: set[str] = set()
        self.per_token_keys: list[PerTokenKey] = []
        self.seen_pads: tuple[int, ...] = ()
        self.pads_with_eos = self.adds_eos = self.keeps_eos = False
        fixed, declared = self.spec.fix(job.settings)
        self._probe(Case(examples=(), kind=self.kind, options=fixed, declared=declared))
        given = (*self.seen_pads, fixed.get("pad_token_id"), fixed.get("eos_token_id"))
        self.spec = replace(
            self.spec,
            inputs=Inputs(
                kinds=(self.kind,),
                adds_eos=self.adds_eos,
                constants=constants_of(target.function, dict(target.options)),
                reserved_ids=tuple(
                    sorted({t for t in given if isinstance(t, int) and t >= FIRST_TRACED})
                ),
            ),
            versions=imported_versions(target.function),
            definition=definition_of(target.function),
            per_token_keys=tuple(dict.fromkeys(self.per_token_keys)),
        )

    def _options(self, job: Job) -> tuple[Option, ...]:
        ours = self.parameters.known_options()
        names = {option.name for option in ours}
        if (
            "pad_token_id" in names - {*self.target.options}
            and "eos_token_id" not in self.parameters
        ):
            ours.append(flag("ends_with_eos"))
        ours += [Option(name, (None,), open=True) for name in KEY_OPTIONS]
        if "eos_token_id" not in names:
            ours.append(Option("eos_token_id", (None,), size=True))
        ours += CALL_OPTIONS
        asked = CONTAINER.name in {*job.settings, *self.target.options}
        if not asked and not uses_torch(self.target.function):
            # Tensor rows would import torch. It stays open, for a stored witness that has them.
            ours[ours.index(CONTAINER)] = replace(CONTAINER, choices=("list", "numpy"), open=True)
        return self.parameters.options(self.target, ours)

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values = self.spec.values(case)
        chosen = CollatorOptions.of(values)
        eos = chosen.eos_token_id if isinstance(chosen.eos_token_id, int) else EOS
        pad = chosen.pad_token_id if isinstance(chosen.pad_token_id, int) else eos
        ends = (
            chosen.eos_token_id is not None
            if chosen.ends_with_eos is None
            else chosen.ends_with_eos
        )
        ends |= self.adds_eos
        pads = (pad, *self.seen_pads, *([eos] if self.pads_with_eos else []))
        encoding = Encoding(
            eos_token_id=eos if ends else None, adds_eos=self.adds_eos, pad_ids=pads
        )
        policy = policy_of(self.target, values, case.declared)
        if self.keeps_eos and policy.truncation_mode == "keep_start":
            policy = replace(policy, keeps_eos=True)
        given = replace(encoding, eos_token_id=None) if self.adds_eos else encoding
        return observe_call(
            Observation(policy=policy, encoding=encoding),
            case,
            partial(self._build, values, pad, eos),
            lambda case: self._prepared(token_rows(Source(case, given, policy))),
            self._snapshot,
        )

    def _prepared(self, rows: list[Row]) -> list[Row]:
        prepare = self.target.prepare
        try:
            with counted():
                return [dict(prepare(row)) for row in rows] if prepare else rows
        except Exception as error:
            raise CannotCheck(
                f"prepare= must take a row, an empty one too, and return a dict. It failed with "
                f"{type(error).__name__}: {error}."
            ) from None

    def _build(self, values: Mapping[str, Value], pad: int, eos: int) -> Collate:
        filled = self.parameters.pick(
            arguments(values) | {"pad_token_id": pad, "eos_token_id": eos}
        )
        if "tokenizer" in self.parameters:
            filled["tokenizer"] = _tokenizer(pad, eos)
        if not self.is_factory:
            return partial(self.target.function, **filled)
        collate: Collate = self.target.function(**filled)
        if not callable(collate):
            raise CannotCheck(
                f"{self.parameters.name} takes no rows, so it was called as a factory, but it "
                "returned "
                f"{collate!r:.60}. It must return a function that takes a list of rows."
            )
        return collate

    def _snapshot(self, output: Any) -> Snapshot:
        if not isinstance(output, Mapping):
            return Snapshot(
                {}, unreadable={"the output": f"a {type(output).__name__}, not a mapping"}
            )
        named: dict[str, Any] = {}
        for key, value in output.items():
            # A side of a pair may come as a batch of its own.
            inner = value.items() if isinstance(value, Mapping) else [("", value)]
            named |= {f"{key}_{name}".removesuffix("_"): item for name, item in inner}
        snapshot = Snapshot.of({self.names.get(key, key): value for key, value in named.items()})
        for key in self.batched_keys & snapshot.arrays.keys():
            if snapshot.arrays[key].ndim < 2 and snapshot.arrays[key].size:
                del snapshot.arrays[key]
                snapshot.unreadable[key] = "without the batch axis that it has for other rows"
        return snapshot

    def _probe(self, template: Case) -> None:
        """Learn its key names, its pad id and whether it adds an end token, by calling it."""
        long_enough = {"max_length": DEFAULT_MAX_LENGTH} if "max_length" in self.parameters else {}
        template = template.without(CONTAINER.name).with_options(long_enough)
        rejected = int(self.kind == "preference")
        short, long = (
            Example(prompt=1, completion=2, rejected=rejected),
            Example(prompt=2, completion=12, rejected=3 * rejected),
        )
        for examples in ((short, long), (long, long), (short,)):
            case = replace(template, examples=examples)
            seen = self.observe(case)
            if seen.collated:
                break
        else:
            self._rule_out_other_rows(seen)
            return
        source = Source(case, seen.encoding, seen.policy)
        self.names = keys.learn(seen.collated[0], source)
        declared = {
            str(case.options[name]): role
            for name, role in KEY_OPTIONS.items()
            if name in case.options
        }
        self.names = {
            key: name for key, name in self.names.items() if name not in declared.values()
        } | declared
        for key in declared.keys() - seen.collated[0].keys:
            raise unknown("output key", key, seen.collated[0].keys)
        grids = self._grids(case, must_read=True)
        self._find_per_token_keys(case)
        for own in self.spec.options:  # A key may come with an option.
            if own.name in self.target.options and own.name not in case.options:
                for value in own.choices[1:_MOST_PROBED_VALUES]:
                    self._find_per_token_keys(case.with_options({own.name: value}))
        self.batched_keys = {key for grid in grids if len(grid.tokens) > 1 for key in grid.shapes}
        surplus = Counter(token for grid in grids for token in grid.tokens.ravel().tolist())
        surplus.subtract(source.tokens.tolist())
        eos = CollatorOptions.of(self.spec.values(case)).eos_token_id
        for token, count in surplus.most_common(2):
            if count > len(source.sequences):
                if token == eos:
                    self.pads_with_eos = True
                else:
                    self.seen_pads += (token,)
        if isinstance(eos, int):
            self.adds_eos = True
            self.adds_eos = self._ends_in(eos, replace(case, examples=(long,)))
            if "max_length" in self.parameters:
                cut = replace(case, examples=(long,)).with_options(
                    {"max_length": 4, "truncation_mode": "keep_start"}
                )
                self.keeps_eos = self.adds_eos and self._ends_in(eos, cut)

    def _find_per_token_keys(self, case: Case) -> None:
        """Call it on rows of three lengths, unless the field table has all of its keys."""
        snapshots = []
        # The last is long, so that padding to a multiple or to the limit gives another width.
        for rows, prompt, completion in ((2, 2, 12), (2, 4, 5), (3, 100, 203)):
            rejected = completion if self.kind == "preference" else 0
            row = Example(prompt=prompt, completion=completion, rejected=rejected)
            if row.length > DEFAULT_MAX_LENGTH and "max_length" in self.parameters:
                case = case.with_options({"max_length": 320})
            snapshots += self.observe(replace(case, examples=(row,) * rows)).collated[:1]
            if not snapshots or not unnamed(snapshots[0].keys):
                return
        if len(snapshots) > 1:
            self.per_token_keys += keys.per_token(snapshots, fewer=5)

    def _grids(self, case: Case, *, must_read: bool = False) -> list[Fields]:
        seen = self.observe(case)
        grids: list[Fields] = []
        for snapshot in seen.collated:
            with suppress(Misaligned):
                grids = read(snapshot, seen.policy)
            if must_read:
                _require_readable(snapshot, grids, self.kind)
        return grids

    def _ends_in(self, eos: int, case: Case) -> bool:
        """Whether the last ordinary token is followed by an end token that is not mere padding."""
        for grid in self._grids(case)[:1]:
            tokens = grid.tokens[0]
            after = (
                np.flatnonzero(
                    (tokens >= FIRST_TRACED) & (tokens != eos) & ~np.isin(tokens, self.seen_pads)
                )[-1:]
                + 1
            )
            for column in after:
                scored = grid.predicts is not None and grid.predicts[0, column - 1] == eos
                shown = (
                    grid.mask is not None
                    and tokens[column : column + 1].tolist() == [eos]
                    and grid.mask[0, column]
                )
                return bool(shown or (scored and (grid.mask is None or grid.shifted)))
        return False

    def _rule_out_other_rows(self, seen: Observation) -> None:
        """A KeyError for a column of another kind of row is our mistake, and not a crash."""
        other, columns = (
            ("preference", ("prompt_ids", "chosen_ids", "rejected_ids"))
            if self.kind == "sft"
            else ("sft", ("input_ids", "labels"))
        )
        if seen.crash and seen.crash.missing_key in columns:
            raise CannotCheck(
                f"{self.parameters.name} failed with {seen.crash.message} on {self.kind} rows. "
                f"It seems to take {other} rows: pass --kind {other}."
            )
        if seen.crash and (asked := DERIVED_COLUMN.fullmatch(seen.crash.missing_key)):
            raise CannotCheck(
                f"{self.parameters.name} reads the column {asked[0]!r}, which seqcheck's rows "
                "lack. Add it to each row: seqcheck.Target(..., prepare=FUNCTION)."
            )


def _is_factory(target: Target, job: Job) -> bool:
    """A collate function's first parameter takes the rows: it is required, and of no known name."""
    if inspect.isclass(target.function):
        return True
    parameters = Parameters(target.function)
    if not parameters.positional:
        return not parameters.variadic
    first = parameters.positional[0]
    return first not in parameters.required() or first in {*FILLED, *target.options, *job.settings}


def _require_readable(snapshot: Snapshot, grids: list[Fields], kind: Kind) -> None:
    if "the output" in snapshot.unreadable:
        raise CannotCheck(
            f"The output is {snapshot.unreadable['the output']}. "
            "Return a dict, with input_ids and labels for example."
        )
    present = [*snapshot.arrays, *snapshot.unreadable]
    seen = ", ".join(present) or "none"
    if not any(key.endswith(("input_ids", "tokens")) for key in present):
        raise CannotCheck(
            f"No key of the output holds the tokens. Keys seen: {seen}. "
            "Declare the one that does: --set input_ids_key=NAME."
        )
    if kind == "sft" and grids and grids[0].predicts is None and not grids[0].problems:
        raise CannotCheck(
            f"No key of the output says which tokens are targets. Keys seen: {seen}. Declare the "
            "one that "
            "does: --set labels_key=NAME, --set shift_labels_key=NAME or --set loss_mask_key=NAME."
        )


def _tokenizer(pad: int, eos: int) -> Any:
    if not versions("transformers"):
        raise CannotCheck(
            "The target takes a tokenizer, which needs transformers. Install seqcheck's [hf] extra."
        )
    from seqcheck.targets.hf.tiny import tiny_tokenizer

    return tiny_tokenizer(pad_token_id=pad, eos_token_id=eos)
