"""What a target was seen to do with a case. Ranks send these to the controller, which judges."""

import linecache
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqcheck.core.chat import Chat
from seqcheck.core.policy import Policy
from seqcheck.core.rollouts import Rollouts
from seqcheck.core.step import Step

Array = NDArray[Any]
Headers = dict[tuple[str, str, bool], tuple[tuple[int, bool], ...]]
"""The tokens before a message, each with whether it is trained on. A key is the role of the
message before, the message's own, and whether it is the last."""


class Markup(NamedTuple):
    """A chat template other than seqcheck's plain one."""

    template: str
    words: tuple[str, ...]
    """The text of each special id."""
    reasoning: str
    """An empty think block, if the generation prompt opens one. Some answers begin with it."""
    filler: str
    """The text of an empty message, if the template raises on one that has none."""


class Rendered(NamedTuple):
    """An example, or one side of a pair, as a chat template writes it."""

    tokens: tuple[int, ...]
    supervised: tuple[bool, ...]
    prompt: int
    """How many of the tokens are the prompt's."""
    cue: tuple[int, ...]
    """The rest of the generation prompt, which generation is given and these tokens lack."""


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How a case's examples become token sequences for one target."""

    eos_token_id: int | None = None
    """The id that ends every example, if any does."""
    adds_eos: bool = False
    """The rows lack the end token, and the target or its chat template must add it."""
    bos: bool = False
    chat: bool = False
    images: Literal["", "single", "fixed", "grid"] = ""
    """How many tokens the model spends on an image: one, four, or as many as its size asks."""
    supervise: Literal["all", "completions", "last_completion"] = "completions"
    pad_ids: tuple[int, ...] = (0,)
    markup: Markup | None = None
    rendered: tuple[tuple[Rendered, ...], ...] = ()
    """With `markup`, each example's sequences."""
    headers: Headers | None = None
    """For a template that was read off a run."""


@dataclass(frozen=True)
class Snapshot:
    """A copy of a batch, made before anything else could change it."""

    arrays: dict[str, Array]
    storage: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each key, the address and the element count of the allocation behind it."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Keys whose values are not rectangular numbers, with what they are instead."""
    qkv_format: str | None = None
    """How Megatron's attention is told that the tokens lie: `thd` where they are packed."""
    is_pack: bool = False
    """It is one row of a packed dataset, which the limit bounds as a whole."""

    @classmethod
    def of(cls, batch: Mapping[str, Any]) -> "Snapshot":
        snapshot = cls({}, qkv_format=batch.get("qkv_format"))
        for key, value in batch.items():
            if value is not None and key != "qkv_format":
                snapshot._add(str(key), value)
        return snapshot

    def _add(self, key: str, value: Any) -> None:
        if hasattr(value, "untyped_storage"):
            behind = value.untyped_storage()
            self.storage[key] = (behind.data_ptr(), behind.nbytes() // value.element_size())
            value = value.detach().cpu()
            value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
        elif isinstance(value, np.ndarray):
            root = value
            while isinstance(root.base, np.ndarray):
                root = root.base
            self.storage[key] = (root.ctypes.data, root.nbytes // max(value.itemsize, 1))
        elif isinstance(value, list | tuple):
            value = [row.tolist() if hasattr(row, "tolist") else row for row in value]
        try:
            array = np.array(value)
        except (ValueError, TypeError):
            lengths = [len(row) if hasattr(row, "__len__") else 1 for row in value]
            self.unreadable[key] = f"rows of unequal lengths {lengths[:8]}"
            return
        if array.dtype.kind in "biuf":
            self.arrays[key] = array
        else:
            self.unreadable[key] = f"a {type(value).__name__} that does not hold numbers"

    @property
    def keys(self) -> frozenset[str]:
        return frozenset((*self.arrays, *self.unreadable))

    def same_as(self, other: "Snapshot") -> bool:
        return self.arrays.keys() == other.arrays.keys() and all(
            np.array_equal(array, other.arrays[key], equal_nan=True)
            for key, array in self.arrays.items()
        )


@dataclass(frozen=True, kw_only=True)
class Crash:
    """An exception, a death or a hang in the code under test."""

    message: str
    cause: str
    error: str = ""
    """The name of the exception's type."""
    missing_key: str = ""
    """For a KeyError, the key, and for an AttributeError, the name."""
    frames: tuple[str, ...] = ()
    deliberate: bool = False
    """The code's own `raise` or `assert` ended it."""
    refusal: bool = False
    """The library said clearly that it does not support this."""
    rule: str = "no-crash"

    @classmethod
    def of(cls, error: BaseException, *, building: bool = False) -> "Crash":
        """`building` is true while the target is constructed, when it may refuse its options."""
        ours = str(Path(__file__).parents[1])
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if not frame.filename.startswith(ours)] or stack
        last = frames[-1]
        line = linecache.getline(last.filename, last.lineno or 0).lstrip()
        # If a library underneath raises, the target has called it wrongly: that is no refusal.
        is_own = not short_path(last.filename).startswith(("torch/", "numpy/", "datasets/"))
        is_own &= not last.name.startswith("pyarrow.")  # Newer Pythons find its Cython source.
        # A loader raises again what its worker did, and the worker's frames are lost.
        on_purpose = (is_own or last.name == "reraise") and line.startswith("raise")
        kind = type(error).__name__
        missing = error.name if isinstance(error, AttributeError) else None
        missing = error.args[0] if isinstance(error, KeyError) and error.args else missing
        return cls(
            message=f"{kind}: {str(error).strip()[:600]}",
            cause=f"{kind} in {last.name}",
            error=kind,
            missing_key="" if missing is None else str(missing),
            deliberate=on_purpose or (is_own and isinstance(error, AssertionError)),
            frames=tuple(f"{short_path(f.filename)}:{f.lineno} in {f.name}" for f in frames[-3:]),
            refusal=on_purpose
            and isinstance(
                error, (ValueError, NotImplementedError) if building else NotImplementedError
            ),
        )


def short_path(filename: str) -> str:
    """A file's path from its top package down, which reads the same on every machine."""
    path = Path(filename)
    if "site-packages/" in filename:
        return filename.rpartition("site-packages/")[2]
    packages = [parent for parent in path.parents if (parent / "__init__.py").exists()]
    return str(path.relative_to(packages[-1].parent)) if packages else path.name


Cut = Literal["contiguous", "zigzag", "per_document", "any"]


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """How a rank's `model_input` was split off a collated batch."""

    cut: Cut = "any"
    """The cut over CP that attention and RoPE expect. Ulysses then cuts contiguously."""
    own_batches: bool = False
    """Each SP rank loads batches of its own, and the group works through them in turn."""
    group: int | None = None
    """Ranks with the same number share one batch. It is the DP index unless given."""
    roles: tuple[frozenset[str], ...] = ()
    """For each model input, which of `first`, `last` and `mtp` its pipeline stage is."""
    pads: bool = False
    """The cut pads each document, so its boundaries are not those of the batch."""
    state_space: bool = False
    """Every stage has state-space layers, which read `seq_idx`."""


@dataclass(frozen=True, kw_only=True)
class LoaderPass:
    """What one rank's loader yielded in one epoch, as the examples' indices."""

    batches: tuple[tuple[int, ...], ...]
    promised: int | None = None
    """The loader's `len()`, if it has one."""
    epoch: int = 0
    seed: int = 0
    rerun: bool = False
    """The loader was built again, as a second run of the job would build it."""
    skipped: int | None = None
    """The run was resumed in this epoch, after so many batches."""
    resumed_from: int | None = None
    """The optimizer step of the checkpoint that a trainer was resumed from."""
    weight_error: float | None = None
    """How far that trainer's final weights lie from an uninterrupted run's, as a share of how far
    training moved them."""
    updates: int | None = None
    """The optimizer steps that a trainer took in this pass."""
    last_step: int | None = None
    """The optimizer step that a resumed trainer had reached at the end of this pass."""


@dataclass(frozen=True, kw_only=True)
class LoaderRun:
    """One rank's passes over a loader. Every rank makes the same passes, in the same order."""

    passes: list[LoaderPass]
    step_size: int
    """The examples in one batch of every rank. Fewer than this may be dropped or repeated.
    0 where batches have no fixed size."""
    shuffles: bool = False
    unmarked: tuple[int, ...] = ()
    """The examples that need not show: a trainer may drop them, or keep only shared tokens."""
    accumulation: int = 1
    """A trainer's batches in one optimizer step."""
    max_steps: int | None = None
    """The optimizer steps after which a trainer is to stop, in whichever epoch."""


@dataclass(frozen=True)
class Recipe:
    """A call of a plain function that runs a library. `seqcheck script` pastes its source.

    The function is held by name, since the controller may lack the library that its module imports.
    """

    module: str
    name: str
    arguments: dict[str, Any]
    setup: tuple["Recipe", ...] = ()
    """Calls that must come before the library is imported or ranks are forked: the stand-ins.
    A driver made them as it loaded, and a script makes them at its top."""

    @classmethod
    def of(cls, function: Callable[..., Any], /, **arguments: Any) -> "Recipe":
        return cls(function.__module__, function.__name__, arguments)

    def after(self, *setup: "Recipe") -> "Recipe":
        return replace(self, setup=(*self.setup, *setup))

    def __call__(self, *given: Any) -> Any:
        return getattr(import_module(self.module), self.name)(*given, **self.arguments)


@dataclass(kw_only=True)
class Observation:
    """One rank's record of one case."""

    policy: Policy = field(default_factory=Policy)
    encoding: Encoding = field(default_factory=Encoding)
    judges: Literal["everything", "batches", "crashes"] = "everything"
    """How much of the case can be judged. A driver says so in its plan, before anything has run.
    With `batches` the model's steps are not measured, and with `crashes` no batch is kept."""
    collated: list[Snapshot] = field(default_factory=list)
    model_input: list[Snapshot] = field(default_factory=list)
    """The real arguments of each forward call. On a sharded layout, this rank's shards."""
    sharding: Sharding | None = None
    loading: LoaderRun | None = None
    steps: list[Step] = field(default_factory=list)
    metric_labels: list[int] | None = None
    """In an evaluation, the labels that the trainer gathered for `compute_metrics`."""
    rollouts: Rollouts | None = None
    """Those of all ranks."""
    chats: list[Chat] = field(default_factory=list)
    stopped: dict[int, str] = field(default_factory=dict)
    """The conversations that a template raised on, by their index, each with the error."""
    events: list[dict[str, Any]] = field(default_factory=list)
    """What the observer reported, for a trainer whose loss seqcheck does not know."""
    collectives: int = 0
    on_gpu: bool = False
    """A tensor that the model or a collective was given was on a GPU."""
    crash: Crash | None = None
    planned: Recipe | None = None
    """In a dry run, the recipe that would have been run."""
    is_excerpt: bool = False
    """The batches are some of a run's, so whole examples may be missing from them or repeated."""
    side_effect: str | None = None
    """What the call changed that it should have left alone."""
