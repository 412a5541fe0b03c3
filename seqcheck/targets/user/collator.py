"""Calls a user's collator or packer on a case: a function, a class or a factory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice
from typing import Any

from seqcheck.core.case import Case, Kind, Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.core.options import (
    CONTAINER,
    EXTRA_KEY,
    PAD_TOKEN_ID,
    REUSED,
    TRUNCATION_MODE,
    Option,
    flag,
)
from seqcheck.core.spec import TargetSpec
from seqcheck.targets.collator_calls import Collate, observe_call, pad_id
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.stopwatch import counted
from seqcheck.targets.target import Target
from seqcheck.targets.user import outputs
from seqcheck.targets.user.libraries import uses_torch
from seqcheck.targets.user.parameters import (
    OF_COLLATORS,
    Parameters,
    collator_parameters,
    describing_options,
    policy_of,
    settable,
)
from seqcheck.targets.user.rows import RowForm
from seqcheck.tiny.models import tiny_tokenizer
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, OTHER_EOS

KEY_ROLES = (
    "input_ids", "labels", "shift_labels", "loss_mask", "attention_mask", "position_ids", "seq_idx",
    "cu_seqlens", outputs.LENGTHS, outputs.PROMPT_LENGTHS, outputs.DOCUMENT_LENGTHS,
)  # fmt: skip
"""The roles for which `--set ROLE_key=NAME` names a key of the output."""
LONGEST_PROBE = 14


@dataclass
class Conventions:
    """How a collator takes its rows and gives its batches, as far as `probes.py` has learned."""

    form: RowForm
    names: dict[str, str] = field(default_factory=dict)
    """The usual name of each output key that has another name, or that holds lengths."""
    batched_keys: set[str] = field(default_factory=set)
    """The output keys that have a batch axis when there are several rows."""
    seen_pads: tuple[int, ...] = ()
    """The ids, other than EOS, that the collator was seen to pad with."""
    pads_with_eos: bool = False
    adds_eos: bool = False
    keeps_eos: bool = False
    """A truncated row still ends in the EOS that the collator adds."""


class CollatorDriver:
    """Calls a collator by its `learned` conventions. `ProbedCollator` learns them."""

    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.packs = target.kind == "packer"
        self.kind: Kind = "preference" if target.kind == "preference" else "sft"
        self.parameters = collator_parameters(target, job.settings)
        self.spec = TargetSpec(options=self._options(job.settings))
        own = getattr(self.parameters.named.get("ignore_index"), "default", None)
        ignored = self.parameters.understood(job.settings).get("ignore_index", own)
        form = replace(
            RowForm.declared(self.kind, job.settings),
            ignore_index=ignored if type(ignored) is int and ignored < 0 else IGNORE,
            container=str(job.settings.get("container", self.spec.by_name["container"].default)),
        )
        self.learned = Conventions(form)
        self._arguments: dict[str, Any] = {}
        self._rows: Any = None
        self._row_memory: set[int] = set()
        """The addresses of the arrays in the latest call's rows."""

    def _options(self, settings: Mapping[str, Value]) -> tuple[Option, ...]:
        parameters = self.parameters
        takes_pad = "pad_token_id" in parameters or "tokenizer" in parameters
        takes_eos = "eos_token_id" in parameters or "tokenizer" in parameters
        ours = [PAD_TOKEN_ID] if takes_pad else []
        if takes_eos:
            ours.append(Option("eos_token_id", (EOS, OTHER_EOS), size=True))
        if "max_length" in parameters:
            ours.append(parameters.size_option("max_length"))
        if "truncation_mode" in parameters:
            ours.append(TRUNCATION_MODE)
        if "pad_to_multiple_of" in parameters:
            ours.append(parameters.size_option("pad_to_multiple_of"))
        if (
            takes_pad
            and "pad_token_id" not in self.target.options
            and "eos_token_id" not in parameters
        ):
            ours.append(flag("ends_with_eos"))
        fixed_only = [f"{role}_key" for role in KEY_ROLES]
        fixed_only += ["row", "first_label_live", "masks_prompts", "ignore_index"]
        ours += settable(name for name in fixed_only if name not in parameters)
        ours += describing_options(settings, OF_COLLATORS)
        if not takes_eos:
            ours.append(Option("eos_token_id", (None,), size=True))
        container = CONTAINER
        is_asked = "container" in {*settings, *self.target.options}
        if not is_asked and not uses_torch(self.target.function):
            # Tensor rows would import torch. The option stays open, for a stored witness with them.
            container = replace(CONTAINER, choices=("list", "numpy"), open=True)
        ours += [container, EXTRA_KEY, REUSED]
        filled = {"tokenizer", "ignore_index"} - settings.keys()
        return parameters.options(self.target, settings, ours, filled)

    def _values(self, case: Case) -> dict[str, Any]:
        return self.parameters.understood(self.spec.values(case))

    def encoding(self, values: Mapping[str, Value]) -> Encoding:
        """Return how examples become tokens, given the options' values in a case."""
        learned = self.learned
        told = values.get("eos_token_id")
        eos = told if isinstance(told, int) else EOS
        # Without the option `ends_with_eos`, rows end in EOS only if its id has been given.
        ends = values.get("ends_with_eos")
        if ends is None:
            ends = told is not None
        supervise = "all" if values.get("masks_prompts") is False else learned.form.supervise
        by_length = {outputs.PROMPT_LENGTHS, outputs.COMPLETION_LENGTHS}
        if self.kind == "sft" and by_length & {*learned.names.values()}:
            supervise = "last_completion"  # One length cannot describe two turns.
        return Encoding(
            eos_token_id=eos if ends or learned.adds_eos else None,
            adds_eos=learned.adds_eos,
            supervise=supervise,
            pad_ids=(
                pad_id(values, eos),
                *learned.seen_pads,
                *([eos] if learned.pads_with_eos else []),
            ),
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
        """Build the collator, call it on the case's rows, and return what was seen."""
        values = self._values(case)
        form = self.learned.form
        encoding = self.encoding(values)
        policy = policy_of(self.target, values, case.declared)
        if self.learned.keeps_eos and policy.truncation_mode == "keep_start":
            policy = replace(policy, keeps_eos=True)
        seen = Observation(policy=policy, encoding=encoding)
        given = replace(encoding, eos_token_id=None) if encoding.adds_eos else encoding
        live = values.get("first_label_live") is not False

        def rows_of(case: Case) -> list[Row]:
            rows = form.rows(Source(case, given, policy), first_label_live=live)
            if without_overlong:
                fits = (length <= (policy.limit or 0) for length in _lengths(case, seen))
                rows = list(compress(rows, fits))
            return self._prepared(rows)

        if without_overlong and not rows_of(case):
            return seen
        build = partial(self._build, values, encoding, 2 * case.size + 16)

        def snapshots(batches: list[Any]) -> list[Snapshot]:
            return [self._snapshot(batch, encoding) for batch in batches]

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

    def _build(self, values: dict[str, Any], encoding: Encoding, most_packs: int) -> Collate:
        """Return a function from rows to a list of batches: a collator's, or the packed rows."""
        parameters = self.parameters
        eos = values.get("eos_token_id")
        ids = {"pad_token_id": encoding.pad_ids[0], "eos_token_id": EOS if eos is None else eos}
        given = values | ids
        if "ignore_index" in parameters.required():
            given.setdefault("ignore_index", IGNORE)
        if "tokenizer" in parameters:
            given["tokenizer"] = _tokenizer(ids)
        self._arguments = parameters.pick(given)
        self._rows = None
        function = collate_function(self.target, parameters, self._arguments)

        def call(rows: list[Row]) -> list[Any]:
            # An earlier call's rows may have been freed, and their addresses given to the output.
            self._row_memory.clear()
            if rows and any(hasattr(value, "shape") for value in rows[0].values()):
                for row in rows:
                    self._row_memory.update(at for at, _ in Snapshot.of(row).storage.values())
            self._rows = self.learned.form.typed(rows)
            output = function(self._rows)
            return self._all_packs(output, most_packs) if self.packs else [output]

        return call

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
        if self.parameters.given:
            return self.parameters.call(self._arguments, self._rows)
        made = self.parameters.call(self._arguments)
        return made if self._rows is None else f"{made}({self._rows!r:.300})"

    def _snapshot(self, output: Any, encoding: Encoding) -> Snapshot:
        """Return a copy of one batch, with the usual names of keys and the usual ignore index."""
        members = outputs.members(output, pairs=self.kind != "sft")
        names = self.learned.names
        named = {key: value for key, value in members.items() if key not in names}
        named |= {names[key]: value for key, value in members.items() if key in names}
        snapshot = Snapshot.of(outputs.with_masks(named, names.values(), encoding.pad_ids))
        if (ignored := self.learned.form.ignore_index) != IGNORE:
            for array in snapshot.arrays.values():
                if array.dtype.kind == "i":
                    # The two are swapped, since to this collator -100 is a label like any other.
                    theirs = array == ignored
                    array[array == IGNORE] = ignored
                    array[theirs] = IGNORE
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


def collate_function(target: Target, parameters: Parameters, arguments: dict[str, Any]) -> Any:
    """Return the function that takes the rows: the target with its arguments, or what it makes."""
    if parameters.given:
        return partial(target.function, **arguments)
    made = function = target.function(**arguments)
    if target.kind == "packer" and not callable(made):
        function = getattr(made, "pack", None)
    if not callable(function):
        raise CannotCheck(
            f"{parameters.name} takes no rows, so it was called as a factory, but it "
            f"returned {made!r:.60}. It must return a function that takes a list of rows."
        )
    return function


def _tokenizer(ids: dict[str, Any]) -> Any:
    if not versions("transformers"):
        raise CannotCheck(
            "The target takes a tokenizer, which needs transformers. Install seqcheck's [hf] extra."
        )
    return tiny_tokenizer(**ids)
