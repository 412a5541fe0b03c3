"""Drives a user's sharder, and a user's distributed `get_batch`.

The whole batch is seqcheck's own, so only what is done to it afterwards is judged.
"""

from collections.abc import Mapping
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import TOKENS
from seqcheck.core.observation import Observation, Sharding, Snapshot
from seqcheck.core.options import Option, flag
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.reference.arguments import returned
from seqcheck.stand_ins.device import has_gpu_tensor
from seqcheck.targets.driver import Job, catching_crash
from seqcheck.targets.packed_params import with_params_as_fields
from seqcheck.targets.target import Target, setup_once
from seqcheck.targets.user.constants import constants_of
from seqcheck.targets.user.parameters import Parameters
from seqcheck.targets.whole_batches import (
    dealt_rows,
    megatron_style,
    plain_rows,
    repeating,
    whole_batch,
)


def _snapshot(
    seen: Observation, output: Any, name: str, *, labels_shifted: bool = False
) -> Snapshot:
    """Return a copy of the batch that the function `name` returned, and note its device."""
    if isinstance(output, tuple) and output and isinstance(output[0], Mapping):
        output = output[0]  # The rest is bookkeeping, such as how much padding was added.
    if output is not None and not isinstance(output, Mapping):
        raise CannotCheck(
            f"{name} returned a {type(output).__name__}. It must return a dict of tensors."
        )
    named = with_params_as_fields(output or {})
    seen.on_gpu = has_gpu_tensor(named.values())
    if labels_shifted and "labels" in named:
        named.setdefault("shift_labels", named.pop("labels"))
    return Snapshot.of(named)


def _without_whole_mask(shard: Snapshot, size: int) -> Snapshot:
    """Return the shard without its attention mask, if that covers every shard's columns.

    Such a mask is right under Ulysses, which gathers the sequence for attention.
    """
    shapes = {key: array.shape for key, array in shard.arrays.items()}
    match shapes.get("input_ids"):
        case (rows, width) if size > 1 and shapes.get("attention_mask") == (rows, width * size):
            del shard.arrays["attention_mask"]
    return shard


class SharderDriver:
    """Drives `fn(batch, rank, world_size) -> batch`. Ranks take turns, unless it has a `setup`."""

    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.set_up = setup_once(target, job.layout)
        if job.layout.world_size != job.layout.cp * job.layout.sp:
            raise CannotCheck(f"A sharder cuts along cp or sp, so it cannot run on {job.layout}.")
        self.parameters = Parameters(target.function, given=3)
        if len(self.parameters.positional) < 3 and not self.parameters.variadic:
            raise CannotCheck(
                f"A sharder takes (batch, rank, world_size), and {self.parameters.name} does not."
            )
        ours = [flag("packed"), flag("first_label_live"), Option("any_width", (False,), open=True)]
        self.spec = TargetSpec(
            options=self.parameters.options(target, job.settings, ours, ["pad_token_id"]),
            observes=Observes.RANKS if target.setup else Observes.SHARDS,
            max_examples=100,
            process=RunsIn.RANKS if target.setup else RunsIn.ANY,
            inputs=Inputs(empty_rows=False, constants=constants_of(target.function)),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values = self.parameters.understood(self.spec.values(case))
        size = case.layout.world_size
        multiple = 1 if values["any_width"] else 2 * size
        batch = whole_batch(plain_rows(case), multiple, packed=values["packed"])
        if values["first_label_live"]:
            batch["labels"][:, 0] = batch["input_ids"][:, 0]
        batch = returned({key: batch[key] for key in ("input_ids", "labels", "position_ids")}, "pt")
        seen = Observation(collated=[Snapshot.of(batch)], sharding=Sharding(cut=self.target.cut))
        filled = self.parameters.pick(values | {"pad_token_id": 0})
        with catching_crash(seen):
            self.set_up()
            shard = _snapshot(
                seen,
                self.target.function(batch, rank, size, **filled),
                self.parameters.name,
                labels_shifted=self.target.policy.declaring(case.declared).labels_shifted,
            )
            if shard.keys.isdisjoint(TOKENS.keys):
                raise CannotCheck(
                    "No key of the shard holds the tokens. Keys seen: "
                    f"{', '.join(shard.arrays) or 'none'}. "
                    "Return them as input_ids."
                )
            seen.model_input.append(_without_whole_mask(shard, size))
        return seen


class GetBatchDriver:
    """Drives `fn(loader, layout) -> batch` on real ranks. Only the first TP rank has a loader."""

    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.set_up = setup_once(target, job.layout)
        self.parameters = Parameters(target.function, given=2)
        filled = ("seq_length", "micro_batch_size")
        ours = [flag("packed")] if "packed" in self.parameters or "packed" in target.options else []
        self.spec = TargetSpec(
            options=self.parameters.options(target, job.settings, ours, filled),
            observes=Observes.RANKS,
            max_examples=40,
            inputs=Inputs(longest_row=0, empty_rows=False),
            process=RunsIn.RANKS,
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        layout = case.layout
        values = self.parameters.understood(self.spec.values(case))
        here = layout.coordinates(rank)
        packed = bool(values.get("packed"))
        rows = dealt_rows(case, here.dp, layout.dp)
        multiple = 2 * layout.cp * layout.sp  # This suits every CP and SP cut of the layout.
        batch = megatron_style(whole_batch(rows, multiple, packed=packed, pad_documents=True))
        cut = "zigzag" if self.target.cut == "per_document" and not packed else self.target.cut
        policy = repeating(self.target.policy.declaring(case.declared), layout.dp)
        seen = Observation(policy=policy, sharding=Sharding(cut=cut))
        rows_in_batch, width = batch["tokens"].shape
        filled = values | {"seq_length": width, "micro_batch_size": rows_in_batch}
        loader = None
        if here.tp == 0:
            seen.collated.append(Snapshot.of(batch))
            loader = iter([returned(batch, "pt")])
        with catching_crash(seen):
            self.set_up()
            output = self.target.function(loader, layout, **self.parameters.pick(filled))
            seen.model_input.append(_snapshot(seen, output, self.parameters.name))
        return seen
