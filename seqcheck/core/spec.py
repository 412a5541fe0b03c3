"""What a loaded target tells the search about itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Flag, IntEnum, auto
from typing import NamedTuple

from seqcheck.core.case import Case, Kind, Value
from seqcheck.core.downstream import DownstreamCall
from seqcheck.core.errors import BadSetting, CannotCheck, unknown
from seqcheck.core.observation import Crash
from seqcheck.core.options import Option, spell
from seqcheck.core.policy import Policy


class Observes(Flag):
    """What a driver records of the target's own work. A rule concerns it if the rule reads that."""

    BATCHES = auto()
    """The batches that it builds from rows."""
    TOKENS = auto()
    """Which tokens reach the model, and at which positions, from batches that seqcheck built."""
    BOUNDARIES = auto()
    """The document boundaries that it hands on with a packed batch."""
    SHARDS = auto()
    """Each rank's part of a batch."""
    PEERS = auto()
    """What TP, PP, CP and SP peers each hold."""
    COLLECTIVES = auto()
    FIRST_EPOCH = auto()
    """Which examples each rank loads in one epoch."""
    EPOCHS = auto()
    """Each epoch's batches, and the loader's `len()`."""
    RERUNS = auto()
    """The order of examples when the job is run again, with the same seed and with another."""
    RESUMING = auto()
    EVALUATION = auto()
    CHATS = auto()
    """What a chat template and the trainer make of a conversation."""
    ROLLOUTS = auto()
    """What was sampled, and what is then trained on it."""
    ADVANTAGES = auto()
    LOGITS = auto()
    GRADIENTS = auto()

    RANKS = SHARDS | PEERS | COLLECTIVES
    MODEL = LOGITS | GRADIENTS


class RunsIn(IntEnum):
    """Where a target can run. Each step costs more than the one before it."""

    ANY = auto()
    """In the controller or a fork of it, which then plays each rank in turn."""
    WORKER = auto()
    """In a new process if it can be imported there, since it sets global state."""
    RANKS = auto()
    """Under torch.distributed, even on one rank."""


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The data that the search should generate for a target."""

    kinds: tuple[Kind, ...] = ("sft",)
    adds_eos: bool = False
    """It is given text, or rows that it must end itself."""
    chat_formats: tuple[str, ...] = ()
    """The values of its `format` option under which rows are conversations."""
    longest_row: int = 70_000
    """The longest extra row to try after the drawn cases, in tokens. 0 tries none."""
    many_rows: bool = True
    """Hundreds of rows are cheap enough to try."""
    min_tokens_options: tuple[str, ...] = ()
    """The options whose product is the least number of tokens that each DP rank needs."""
    empty_rows: bool = True
    """Rows with no tokens can reach it."""
    empty_dataset: bool = False
    """It is given a whole dataset, which unlike a batch may be empty."""
    cases: tuple[Case, ...] = ()
    """Cases to run in place of drawn ones, for a target whose options are to be gone through."""
    batch_options: tuple[str, ...] = ()
    """The options that give a batch's rows and, after that, the batches in an optimizer step."""
    sampler_examples: int = 0
    """Largest dataset to generate for a sampler, in examples. 0 for all other targets."""
    constants: tuple[int, ...] = ()
    """The integers in its own code. Widths and batch sizes are tried at and beside each."""
    reserved_ids: tuple[int, ...] = ()
    """Token ids that mean something to the target, so no ordinary token may have one."""


class PerTokenKey(NamedTuple):
    """A key outside the field table, which was seen to grow with the tokens."""

    key: str
    axes: int
    width_axis: int
    has_rows: bool
    """Its first axis was seen to follow the batch's rows."""


@dataclass(frozen=True)
class Refusal:
    """A refusal that a built-in target's library is right to make."""

    says: str
    """A pattern that is found in the error's message."""
    when: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """The values that options must have. With others, the same words reject valid options."""

    def covers(self, message: str, values: Mapping[str, Value]) -> bool:
        applies = all(values.get(name) in allowed for name, allowed in self.when.items())
        return applies and re.search(self.says, message) is not None


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    """A loaded target's description of itself, in one environment and layout."""

    options: tuple[Option, ...]
    observes: Observes = Observes.BATCHES
    inputs: Inputs = Inputs()
    process: RunsIn = RunsIn.ANY
    uses_device: bool = False
    """It runs on the GPU, if it is given one, even without torch.distributed."""
    max_examples: int = 250
    slow: bool = False
    """A case costs far more to run than to draw."""
    per_token_keys: tuple[PerTokenKey, ...] = ()
    crashed_probes: tuple[tuple[Case, Crash], ...] = ()
    """The cases on which it crashed while its driver was learning its conventions."""
    refusals: tuple[Refusal, ...] | None = None
    """The refusals that a built-in target expects. A user's target has None, and may make any."""
    definition: str = ""
    """For a user's code, where it is defined: `file.py:name`."""
    calls: tuple[DownstreamCall, ...] = ()
    """The calls that downstream code makes into its library."""
    versions: dict[str, str] = field(default_factory=dict)
    stand_ins: tuple[str, ...] = ()
    readings: tuple[str, ...] = ()
    """What seqcheck took a user's own names and forms to mean."""
    excluded: dict[str, str] = field(default_factory=dict)
    """The fields of the library's config that are not searched, each with the reason."""
    unclassified: tuple[str, ...] = ()
    """Those that are neither searched nor excluded, as a new release's may be."""

    def __post_init__(self) -> None:
        names = {option.name for option in self.options}
        for option in self.options:
            for name in option.needs.keys() - names:
                raise ValueError(f"{option.name} needs the option {name}, which is not offered")

    @property
    def needs_ranks(self) -> bool:
        return self.process >= RunsIn.RANKS

    def values(self, case: Case) -> dict[str, Value]:
        """Every option's value in the case, defaults included."""
        return {option.name: option.default for option in self.options} | case.options

    def expects(self, refusal: Crash, case: Case) -> bool:
        """Return whether the target is right to refuse this case with this error."""
        if self.refusals is None:
            return True
        return any(each.covers(refusal.message, self.values(case)) for each in self.refusals)

    def normalise(self, case: Case) -> Case:
        """Drop the options that are at their default, or that nothing would read."""
        values = self.in_force(case.options)
        kept = (o.name for o in self.options if values.get(o.name, o.default) != o.default)
        return replace(case, options={name: values[name] for name in kept})

    def in_force(self, options: Mapping[str, Value]) -> dict[str, Value]:
        """The value of each option that means something beside these, defaults included."""
        values, found = {option.name: option.default for option in self.options}, {}
        for option in self.options:
            if not option.needs or all(values[name] in ok for name, ok in option.needs.items()):
                found[option.name] = values[option.name] = options.get(option.name, option.default)
        return found

    def lacks(self, case: Case) -> str | None:
        """The first of a case's options that this target does not have."""
        options = {option.name: option for option in self.options}
        for name, value in case.options.items():
            if name not in options or not options[name].accepts(value):
                return spell({name: value})
        return None if case.kind in self.inputs.kinds else f"{case.kind} rows"

    def fix(self, settings: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        """Split `--set` values into fixed options and declared policy."""
        options = {option.name: option for option in self.options}
        policies = [policy.name for policy in fields(Policy)]
        fixed, declared = {}, {}
        for name, value in settings.items():
            if name in options and options[name].accepts(value):
                fixed[name] = value
            elif name in options:
                option = options[name]
                allowed = [
                    json.dumps(c)
                    for c in option.choices
                    if not (option.size and c != 0 and type(c) is int)
                ]
                if option.size:
                    allowed.append("a whole number from 1 up")
                raise BadSetting(f"Cannot set {spell({name: value})}. Use {' or '.join(allowed)}.")
            elif name in policies:
                declared[name] = value
            elif name in self.excluded:
                raise BadSetting(
                    f"Cannot set {name}, which is not searched: {self.excluded[name]}."
                )
            else:
                raise BadSetting(*unknown("option", name, {*options, *policies}).args)
        try:
            Policy().declaring(declared)
        except ValueError as error:
            raise CannotCheck(f"Cannot declare that policy: {error}.") from None
        return fixed, declared
