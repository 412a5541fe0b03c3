"""Follows a model's trainable parameters: their values, and what each backward pass gives them.

A sample of the gradient that reaches an optimizer is a sum of the samples that the backward passes
of all ranks gave. The factors in that sum show how they were combined, whatever code did it.
"""

from __future__ import annotations

import math
import re
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .forward import is_lookup
from .patches import Reporter, safely
from .ranks import checksum, local, packed, place, shape_of

WINDOW = 8
"""A sample is this many runs of this many neighbouring elements. A run can be found by value."""
_MOST_SAMPLED = 48
"""Of a large model, the gradients of about this many parameters are sampled."""
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass(eq=False)
class Followed:
    name: str
    parameter: Any
    owner: Any
    attribute: str
    model: int
    is_sampled: bool
    size: int = 0
    """Its elements on this rank while it is in use, when FSDP and ZeRO have made it whole."""
    index: Any = None
    """The places of its sample among those elements."""
    values: Any = None
    """Its sample, as the latest forward pass used it."""
    is_called: bool = False
    largest_gradient: float | None = None
    """That of the first gradient that was not zero, or 0. None until a gradient comes."""

    @property
    def stored(self) -> Any:
        """The elements that this rank keeps between uses."""
        return local(getattr(self.parameter, "ds_tensor", self.parameter))

    @property
    def is_sharded(self) -> bool:
        is_managed = getattr(self.owner, "_is_fsdp_managed_module", False)
        return is_managed or hasattr(self.parameter, "ds_id")


def _sample_index(size: int, device: Any) -> Any:
    if size <= WINDOW * WINDOW:
        return torch.arange(size, device=device)
    starts = [(size - WINDOW) * n // (WINDOW - 1) for n in range(WINDOW)]
    return (torch.tensor(starts)[:, None] + torch.arange(WINDOW)).flatten().to(device)


def _coordinates(tensor: Any) -> list[int]:
    """Return which of a DTensor's shards this rank has, along each mesh axis that splits it."""
    if not hasattr(tensor, "placements"):
        return []
    mesh = tensor.device_mesh
    places = enumerate(zip(tensor.placements, mesh.get_coordinate()))
    return [at for axis, (how, at) in places if mesh.size(axis) > 1 and not how.is_replicate()]


def _expert_rank(model: Any, path: str, parameter: Any) -> int | None:
    """Return the rank in its EP group of a parameter that is declared as an expert's.

    Values cannot tell this of experts that start as copies of one, as they do after upcycling.
    """
    if getattr(parameter, "allreduce", True):
        return None
    names = path.split(".")
    for depth in range(len(names), -1, -1):
        group = getattr(model.get_submodule(".".join(names[:depth])), "ep_group", None)
        if isinstance(group, torch.distributed.ProcessGroup):
            return int(group.rank())
    return None


def count_of(model: Any) -> int:
    return sum(math.prod(shape_of(parameter)) for parameter in model.parameters())


class TrainableParameters:
    def __init__(self, emit: Reporter) -> None:
        self.emit = emit
        self.followed: dict[int, Followed] = {}
        self._by_owner: dict[int, list[Followed]] = {}
        self._names: set[str] = set()
        self._models = WeakIdKeyDictionary()
        self._hooks = WeakIdKeyDictionary()
        self._thawed = WeakIdKeyDictionary()
        """By module, the names of frozen parameters whose place a trainable one took."""
        self._given: dict[str, Any] = {}
        self._news: dict[str, dict[str, Any]] = {}
        self.has_moved = False
        """An optimizer has stepped, so values that are first seen now are not the first ones."""

    def note_new(self, owner: Any, attribute: str, parameter: Any) -> None:
        """Record that a module is given a parameter, as when one is made anew to be sharded."""
        old = owner._parameters.get(attribute)
        if old is not None and not old.requires_grad and getattr(parameter, "requires_grad", False):
            self._thawed.setdefault(owner, set()).add(attribute)

    def follow(self, model: Any, *, is_small: bool) -> None:
        if model in self._models:
            return
        self._models[model] = True
        found = [
            (path, parameter, owner, attribute)
            for path, owner in model.named_modules()
            for attribute, parameter in owner._parameters.items()
            if parameter is not None and parameter.requires_grad and parameter.is_floating_point()
            if id(owner) not in self._by_owner
        ]
        # An odd stride takes both A and B matrices of LoRA, which alternate.
        stride = 1 if is_small else len(found) // _MOST_SAMPLED | 1
        for number, (path, parameter, owner, attribute) in enumerate(found):
            if id(parameter) not in self.followed:
                name = _WRAPPERS.sub("", f"{path}.{attribute}".lstrip("."))
                while name in self._names:
                    name += "'"
                self._names.add(name)
                each = Followed(name, parameter, owner, attribute, id(model), number % stride == 0)
                self.followed[id(parameter)] = each
                self._hook(each, parameter)
                self._describe(each)
                self._tell(each, expert_rank=_expert_rank(model, path, parameter))
                if not each.is_sharded:
                    self._note_values(each, parameter)
            self._by_owner.setdefault(id(owner), []).append(self.followed[id(parameter)])

    def _describe(self, each: Followed) -> None:
        parameter = each.parameter
        is_private = each.is_sharded and not hasattr(parameter, "placements")
        self._tell(
            each,
            model=each.model,
            module=id(each.owner),
            was_frozen=each.attribute in self._thawed.get(each.owner, ()),
            shard=[place()["rank"]] if is_private else _coordinates(parameter),
        )

    def _tell(self, each: Followed, **facts: Any) -> None:
        self._news.setdefault(each.name, {}).update(facts)

    def note_use(self, module: Any, args: tuple[Any, ...]) -> None:
        """Sample and hook the parameters of a module that has just run.

        Only while its module runs is a sharded parameter whole, and then it may be another tensor.
        """
        for each in self._by_owner.get(id(module), ()):
            if not each.is_called and not (
                args and torch.is_tensor(args[0]) and not args[0].numel()
            ):
                each.is_called = True
                self._tell(each, is_called=True, is_table=is_lookup(module, args))
            tensor = getattr(module, each.attribute, None) if module is each.owner else None
            if each.is_sharded and tensor is not None and tensor.requires_grad:
                self._hook(each, tensor)
                if not self.has_moved or each.values is None:
                    self._note_values(each, tensor)

    def _note_values(self, each: Followed, tensor: Any) -> None:
        flat = local(tensor).reshape(-1)
        is_first = each.index is None
        if is_first:
            each.size = len(flat)
            each.index = _sample_index(len(flat), flat.device)
        each.values = flat[each.index]
        if is_first and len(flat):
            sample = packed(each.values)
            self._tell(
                each,
                start=None if self.has_moved else zlib.crc32(sample.encode()),
                values=sample if each.is_sampled else None,
                size=len(flat),
                is_constant=bool((each.values == each.values[0]).all()),
                spacing=float(each.values.abs().max()) * torch.finfo(flat.dtype).eps,
                is_split=bool(getattr(tensor, "tensor_model_parallel", False)),
                slice=_coordinates(tensor),
            )

    def refresh(self) -> None:
        """Look at the parameters again, just before their first step.

        They may have been loaded since the model was first called, or have been whole then.
        """
        for key, each in list(self.followed.items()):
            now = each.owner._parameters.get(each.attribute)
            if each.is_sharded and now is not None and now is not each.parameter:
                each.parameter = now
                self.followed[id(now)] = self.followed.pop(key)
                self._describe(each)
            if not each.is_sharded and each.stored.numel() == each.size:
                each.values = each.stored.reshape(-1)[each.index]

    def _hook(self, each: Followed, tensor: Any) -> None:
        def hook(gradient: Any) -> None:
            self._note_gradient(each, gradient)

        if tensor not in self._hooks:
            self._hooks[tensor] = tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))

    @safely
    def _note_gradient(self, each: Followed, gradient: Any) -> None:
        if gradient is None:
            return
        flat = local(gradient).reshape(-1)
        if not each.largest_gradient and len(flat):
            least, most = flat.aminmax()
            each.largest_gradient = float(most.maximum(-least).nan_to_num(0, 0))
            self._tell(each, largest_gradient=each.largest_gradient)
        if each.is_sampled and each.index is not None and len(flat) == each.size:
            sample = flat[each.index.to(flat.device)].float()
            self._given[each.name] = self._given.get(each.name, 0) + sample

    def take_gradients(self) -> dict[str, str]:
        """Return the samples that backward passes have given since the last call."""
        given = self._given
        self._given = {}
        return {name: packed(sample) for name, sample in given.items()}

    def take_news(self) -> dict[str, dict[str, Any]]:
        """Return what has been learnt of each parameter since the last call."""
        news = self._news
        self._news = {}
        return news

    def checksums(self) -> dict[str, int]:
        """Return a checksum of all the elements that this rank keeps of each parameter."""
        stored = {each.name: each.stored for each in self.followed.values()}
        return {
            name: int(checksum(values))
            for name, values in stored.items()
            if values.numel() and values.untyped_storage().nbytes()
        }

    def remove(self) -> None:
        for handle in self._hooks.values():
            handle.remove()
