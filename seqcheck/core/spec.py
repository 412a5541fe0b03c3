"""What a loaded target tells the search about itself."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, Flag, auto
from functools import cached_property
from typing import NamedTuple

from seqcheck.core.case import Case, Kind, Value, Values
from seqcheck.core.downstream import DownstreamCall
from seqcheck.core.errors import BadSetting, CannotCheck, unknown
from seqcheck.core.observation import Crash
from seqcheck.core.options import Option, spell, unique
from seqcheck.core.policy import Policy


class Observes(Flag):
    """What a driver records of the target's work. A rule concerns a target if it reads some."""

    BATCHES = auto()
    """The batches that the target builds from rows."""
    TOKENS = auto()
    """Which tokens reach the model, and at which positions, from batches that seqcheck built."""
    BOUNDARIES = auto()
    """The document boundaries that the target hands on with a packed batch."""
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


class RunsIn(Enum):
    """The kind of process that a target needs. Each costs more than the one before it."""

    ANY = auto()
    """In the controller or a fork of it, which then plays each rank in turn."""
    WORKER = auto()
    """In a new process, because it sets global state, unless it cannot be imported there."""
    RANKS = auto()
    """Under torch.distributed, even on one rank."""


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The data that the search should generate for a target."""

    kinds: tuple[Kind, ...] = ("sft",)
    adds_eos: bool = False
    """The target is given text, or rows to which it must add EOS itself."""
    chat_formats: tuple[str, ...] = ()
    """The values of its `format` option under which rows are conversations."""
    longest_row: int = 70_000
    """The longest extra row to try after the drawn cases, in tokens. 0 tries none."""
    many_rows: bool = True
    """Hundreds of rows are cheap enough to try."""
    min_tokens_options: tuple[str, ...] = ()
    """The options whose product is the least number of tokens that each DP rank needs."""
    empty_rows: bool = True
    """The target can be given rows with no tokens."""
    empty_dataset: bool = False
    """The target is given a whole dataset, which unlike a batch may be empty."""
    cases: tuple[Case, ...] = ()
    """Cases to run in place of drawn ones, for a target that goes through a list."""
    batch_options: tuple[str, ...] = ()
    """The options that give a batch's rows and, after that, the batches in an optimizer step."""
    sampler_examples: int = 0
    """Largest dataset to generate for a sampler, in examples. 0 for all other targets."""
    constants: tuple[int, ...] = ()
    """The integers in the target's code. Widths and batch sizes are tried at and beside each."""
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

    def covers(self, message: str, values: Values) -> bool:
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
    """The target runs on the GPU, if it is given one, even without torch.distributed."""
    max_examples: int = 250
    slow: bool = False
    """A case costs far more to run than to draw."""
    per_token_keys: tuple[PerTokenKey, ...] = ()
    crashed_probes: tuple[tuple[Case, Crash], ...] = ()
    """The cases on which the target crashed while its driver was learning its conventions."""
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
    library_defaults: dict[str, str] = field(default_factory=dict)
    """The default that the library's config gives each option which is searched."""
    unclassified: tuple[str, ...] = ()
    """The config fields that are neither searched nor excluded, as a new release's may be."""

    def __post_init__(self) -> None:
        for option in self.options:
            if absent := option.needs.keys() - self.by_name:
                raise ValueError(
                    f"{option.name} needs the option {absent.pop()}, which is not offered"
                )

    @cached_property
    def by_name(self) -> dict[str, Option]:
        return {option.name: option for option in self.options}

    @cached_property
    def defaults(self) -> Values:
        return {option.name: option.default for option in self.options}

    def choices(self, name: str, fixed: Values) -> tuple[Value, ...]:
        """Return the values that an option can take: the fixed one, or else each choice once."""
        return (fixed[name],) if name in fixed else unique(*self.by_name[name].choices)

    @property
    def needs_ranks(self) -> bool:
        return self.process is RunsIn.RANKS

    def values(self, case: Case) -> Values:
        """Return every option's value in the case, defaults included."""
        return self.defaults | case.options

    def changed(self, values: Values) -> list[Option]:
        """Return the options to which `values` gives another value than the default."""
        return [o for o in self.options if values.get(o.name, o.default) != o.default]

    def is_unusual(self, case: Case) -> bool:
        """True if the case has an option that only custom code would set."""
        return any(option.unusual and option.name in case.options for option in self.options)

    def expects(self, refusal: Crash, case: Case) -> bool:
        """Return whether the target is right to refuse this case with this error."""
        if self.refusals is None:
            return True
        return any(each.covers(refusal.message, self.values(case)) for each in self.refusals)

    def normalise(self, case: Case) -> Case:
        """Return the case without the options that are at their default, or whose needs fail."""
        values = self.in_force(case.options)
        return replace(case, options={o.name: values[o.name] for o in self.changed(values)})

    def in_force(self, options: Values) -> Values:
        """Return the value of each option whose needs these options meet, defaults included."""
        values = dict(self.defaults)
        found = {}
        for option in self.options:
            if not option.needs or all(values[name] in ok for name, ok in option.needs.items()):
                found[option.name] = values[option.name] = options.get(option.name, option.default)
        return found

    def lacks(self, case: Case) -> str | None:
        """Return the first option or kind of the case that this target does not have, as text."""
        for name, value in case.options.items():
            if name not in self.by_name or not self.by_name[name].accepts(value):
                return spell({name: value})
        return None if case.kind in self.inputs.kinds else f"{case.kind} rows"

    def fix(self, settings: Values) -> tuple[Values, Values]:
        """Split `--set` values into fixed options and declared policy."""
        policies = vars(Policy())
        fixed = {}
        declared = {}
        for name, value in settings.items():
            option = self.by_name.get(name)
            if option and option.accepts(value):
                fixed[name] = value
            elif option:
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
                raise BadSetting(*unknown("option", name, self.by_name | policies).args)
        try:
            Policy().declaring(declared)
        except ValueError as error:
            raise CannotCheck(f"Cannot declare that policy: {error}.") from None
        return fixed, declared
