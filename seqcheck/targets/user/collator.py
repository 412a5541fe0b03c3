"""Calls a user's collator or packer on a case: a function, a class or a factory."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice
from typing import Any

from seqcheck.core.case import Case, Kind, Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.core.options import CONTAINER, PAD_TOKEN_ID, Option, Options, flag, like, option
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.targets.collator_calls import CALL_OPTIONS, Collate, observe_call
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.stopwatch import counted
from seqcheck.targets.target import Target
from seqcheck.targets.user import outputs
from seqcheck.targets.user.libraries import uses_torch
from seqcheck.targets.user.parameters import (
    OF_COLLATORS,
    PACK_SIZE,
    Parameters,
    arguments,
    naming_options,
    policy_of,
    settable,
)
from seqcheck.targets.user.rows import COLUMN, RowForm
from seqcheck.tiny.models import tiny_tokenizer
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

KEY_OPTIONS = {
    f"{role}_key": role
    for role in (
        *("input_ids", "labels", "shift_labels", "loss_mask", "attention_mask", "position_ids"),
        *("seq_idx", "cu_seqlens", outputs.LENGTHS, outputs.PROMPT_LENGTHS),
        outputs.DOCUMENT_LENGTHS,
    )
}
LONGEST_PROBE = 14


@dataclass(frozen=True, kw_only=True)
class CollatorOptions(Options):
    """The options that the driver reads. The collator's own parameters are passed on by name."""

    pad_token_id: int | str = like(PAD_TOKEN_ID)
    eos_token_id: int | None = option(None, size=True)
    ends_with_eos: bool | None = option(None)
    """Whether rows end in EOS. None if the collator takes no pad id, or is told the EOS id."""
    first_label_live: bool | None = option(None)
    masks_prompts: bool | None = option(None)


@dataclass
class Conventions:
    """How a collator takes its rows and gives its batches, as far as `probes.py` has learned."""

    form: RowForm
    names: dict[str, str] = field(default_factory=dict)
    """The usual name of each output key that has another name, or that holds lengths."""
    batched_keys: set[str] = field(default_factory=set)
    seen_pads: tuple[int, ...] = ()
    pads_with_eos: bool = False
    adds_eos: bool = False
    keeps_eos: bool = False


class CollatorDriver:
    """Calls a collator by its `learned` conventions. `ProbedCollator` learns them."""

    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.packs = target.kind == "packer"
        self.kind: Kind = "preference" if target.kind == "preference" else "sft"
        self.is_factory = _is_factory(target, job)
        self.parameters = _parameters(target, job, given=0 if self.is_factory else 1)
        self.parameters.require({*OF_COLLATORS, *target.options, *job.settings} - {"padding_side"})
        self.spec = TargetSpec(options=self._options(job), inputs=Inputs(kinds=(self.kind,)))
        own = getattr(self.parameters.named.get("ignore_index"), "default", None)
        ignored = self.parameters.understood(job.settings).get("ignore_index", own)
        ignored = ignored if type(ignored) is int and ignored < 0 else IGNORE
        form = replace(RowForm.declared(self.kind, job.settings), ignore_index=ignored)
        self.learned = Conventions(replace(form, container=self._values(None)[CONTAINER.name]))
        self._arguments: dict[str, Any] = {}
        self._required = self.parameters.required()
        self._rows: Any = None
        self._row_memory: set[int] = set()

    def _options(self, job: Job) -> tuple[Option, ...]:
        ours = self.parameters.known_options()
        names = {option.name for option in ours}
        if (
            "pad_token_id" in names - {*self.target.options}
            and "eos_token_id" not in self.parameters
        ):
            ours.append(flag("ends_with_eos"))
        columns = [name for name in job.settings if name.startswith(COLUMN)]
        fixed_only = (*KEY_OPTIONS, "row", "first_label_live", "masks_prompts", "ignore_index")
        ours += settable(name for name in (*fixed_only, *columns) if name not in self.parameters)
        ours += naming_options(job.settings, OF_COLLATORS)
        if "eos_token_id" not in names:
            ours.append(Option("eos_token_id", (None,), size=True))
        ours += CALL_OPTIONS
        asked = CONTAINER.name in {*job.settings, *self.target.options}
        if not asked and not uses_torch(self.target.function):
            # Tensor rows would import torch. The option stays open, for a stored witness with them.
            ours[ours.index(CONTAINER)] = replace(CONTAINER, choices=("list", "numpy"), open=True)
        is_set = "ignore_index" in job.settings
        return self.parameters.options(self.target, ours, [] if is_set else ["ignore_index"])

    def _values(self, case: Case | None) -> dict[str, Any]:
        return self.parameters.understood(self.spec.values(case or Case(examples=())))

    def encoding(self, values: Mapping[str, Value]) -> Encoding:
        chosen = CollatorOptions.of(values)
        learned = self.learned
        eos = chosen.eos_token_id if isinstance(chosen.eos_token_id, int) else EOS
        pad = chosen.pad_token_id if isinstance(chosen.pad_token_id, int) else eos
        ends = chosen.ends_with_eos
        ends = chosen.eos_token_id is not None if ends is None else ends
        supervise = "all" if chosen.masks_prompts is False else learned.form.supervise
        by_length = (outputs.PROMPT_LENGTHS, outputs.COMPLETION_LENGTHS)
        if self.kind == "sft" and {*by_length} & {*learned.names.values()}:
            supervise = "last_completion"  # One length cannot describe two turns.
        return Encoding(
            eos_token_id=eos if ends or learned.adds_eos else None,
            adds_eos=learned.adds_eos,
            supervise=supervise,
            pad_ids=(pad, *learned.seen_pads, *([eos] if learned.pads_with_eos else [])),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        seen = self._called(case)
        limit = seen.policy.limit
        crash = seen.crash
        if crash is None or not crash.deliberate:
            return seen
        is_long = max(_lengths(case, seen), default=0) > (limit or LONGEST_PROBE)
        if is_long and limit and seen.policy.overflow == "refuse":
            return self._called(case, without_overlong=True)
        if is_long and not crash.refusal:
            settings = ("" if limit else "--set max_length=N ") + "--set overflow=refuse"
            hint = f"If overlong rows are refused on purpose, declare it: {settings}."
            seen.crash = replace(crash, message=f"{crash.message}\n{hint}")
        return seen

    def _called(self, case: Case, *, without_overlong: bool = False) -> Observation:
        values = self._values(case)
        form = self.learned.form
        encoding = self.encoding(values)
        policy = policy_of(self.target, values, case.declared)
        if self.learned.keeps_eos and policy.truncation_mode == "keep_start":
            policy = replace(policy, keeps_eos=True)
        seen = Observation(policy=policy, encoding=encoding)
        given = replace(encoding, eos_token_id=None) if encoding.adds_eos else encoding
        live = CollatorOptions.of(values).first_label_live is not False

        def rows_of(case: Case) -> list[Row]:
            rows = form.rows(Source(case, given, policy), first_label_live=live)
            if without_overlong:
                fits = (length <= (policy.limit or 0) for length in _lengths(case, seen))
                rows = list(compress(rows, fits))
            return self._prepared(rows)

        if without_overlong and not rows_of(case):
            return seen
        self._row_memory.clear()
        build = partial(self._build, values, encoding, 2 * case.size + 16)
        snapshots = partial(self._snapshots, encoding)
        return observe_call(seen, case, build, rows_of, snapshots, form.container)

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

    def _build(self, values: Mapping[str, Value], encoding: Encoding, most_packs: int) -> Collate:
        eos = CollatorOptions.of(values).eos_token_id
        ids = {"pad_token_id": encoding.pad_ids[0], "eos_token_id": EOS if eos is None else eos}
        required = {"ignore_index": IGNORE} if "ignore_index" in self._required else {}
        filled = self.parameters.pick(required | arguments(values) | ids)
        if "tokenizer" in self.parameters:
            filled |= self.parameters.pick({"tokenizer": _tokenizer(**ids)})
        self._arguments = filled
        self._rows = None
        function = partial(self.target.function, **filled)
        if self.is_factory:
            function = self._made_by(function)

        def call(rows: list[Row]) -> Any:
            if rows and _holds_arrays(rows[0]):
                for row in rows:
                    self._row_memory.update(at for at, _ in Snapshot.of(row).storage.values())
            self._rows = self.learned.form.typed(rows)
            output = function(self._rows)
            return self._all_packs(output, most_packs) if self.packs else output

        return call

    def _made_by(self, factory: Callable[[], Any]) -> Any:
        made = factory()
        function = made if callable(made) or not self.packs else getattr(made, "pack", None)
        if not callable(function):
            raise CannotCheck(
                f"{self.parameters.name} takes no rows, so it was called as a factory, but it "
                f"returned {made!r:.60}. It must return a function that takes a list of rows."
            )
        return function

    def _all_packs(self, output: Any, most: int) -> list[Any]:
        if not (hasattr(output, "__iter__") or hasattr(output, "__getitem__")):
            raise CannotCheck(f"{self.call()} returned {output!r:.60}, and not packed rows.")
        packs = list(islice(outputs.packed_rows(output), most + 1))
        if len(packs) > most:
            raise CannotCheck(
                f"{self.call()} gave more rows than it was given tokens. If it goes through its "
                "data for ever, --set the parameter that stops it after one pass."
            )
        return packs

    def call(self) -> str:
        """Return the latest call, as Python source."""
        if not self.is_factory:
            return self.parameters.call(self._arguments, self._rows)
        made = self.parameters.call(self._arguments)
        return made if self._rows is None else f"{made}({self._rows!r:.300})"

    def _snapshots(self, encoding: Encoding, output: Any) -> list[Snapshot]:
        return [self._snapshot(encoding, each) for each in (output if self.packs else [output])]

    def _snapshot(self, encoding: Encoding, output: Any) -> Snapshot:
        members = outputs.members(output, pairs=self.kind != "sft")
        names = self.learned.names
        named = {key: value for key, value in members.items() if key not in names}
        named |= {names[key]: value for key, value in members.items() if key in names}
        snapshot = Snapshot.of(outputs.with_masks(named, names.values(), encoding.pad_ids))
        if (ignored := self.learned.form.ignore_index) != IGNORE:
            for array in (a for a in snapshot.arrays.values() if a.dtype.kind == "i"):
                # Swap the collator's ignore index with -100, which for it is a label like any
                # other.
                theirs = array == ignored
                ours = array == IGNORE
                array[theirs] = IGNORE
                array[ours] = ignored
        for key in self.learned.batched_keys & snapshot.arrays.keys():
            if snapshot.arrays[key].ndim < 2 and snapshot.arrays[key].size:
                del snapshot.arrays[key]
                snapshot.unreadable[key] = "without the batch axis that it has for other rows"
        # A view of the caller's own rows keeps nothing alive that the dataset does not.
        storage = {k: v for k, v in snapshot.storage.items() if v[0] not in self._row_memory}
        # Packed rows may well be views of one stream of tokens.
        return replace(snapshot, storage={} if self.packs else storage, is_pack=self.packs)


def _lengths(case: Case, seen: Observation) -> list[int]:
    """Return the length of each row, or of each pair's longer side."""
    given = Source(case, seen.encoding, seen.policy).given
    return [max(len(side.tokens) for side in sides) for sides in given]


def _holds_arrays(row: Row) -> bool:
    return any(hasattr(value, "shape") for value in row.values())


def _parameters(target: Target, job: Job, given: int = 0) -> Parameters:
    parameters = Parameters(target.function, given)
    settings = {**target.options, **job.settings}
    parameters.recognising(OF_COLLATORS, settings)
    if target.kind == "packer" and not parameters.has_meaning("max_length"):
        # Of `fn(rows, n)`, the second can only be the limit.
        second = [name for name in parameters.positional[1:2] if name not in OF_COLLATORS]
        required = [name for name in second if given and name in parameters.required()]
        parameters.recognising({"max_length": "|".join([PACK_SIZE, *required])}, settings)
    return parameters


def _is_factory(target: Target, job: Job) -> bool:
    """Return whether the target makes a collate function, as opposed to being one.

    A collate function's first parameter takes the rows, so it is required and has no known name. A
    packer's class may take the rows in the same way.
    """
    if inspect.isclass(target.function) and target.kind != "packer":
        return True
    parameters = _parameters(target, job)
    if not parameters.positional:
        return not parameters.variadic or inspect.isclass(target.function)
    return not parameters.first_takes_rows({*OF_COLLATORS, *target.options, *job.settings})


def _tokenizer(pad_token_id: int, eos_token_id: int) -> Any:
    if not versions("transformers"):
        raise CannotCheck(
            "The target takes a tokenizer, which needs transformers. Install seqcheck's [hf] extra."
        )
    return tiny_tokenizer(pad_token_id=pad_token_id, eos_token_id=eos_token_id)
