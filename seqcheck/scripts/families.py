"""For each built-in target, the template that sets it up and what that template is told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import Unsupported
from seqcheck.core.observation import Observation
from seqcheck.scripts.writing import Code
from seqcheck.search.trials import Runner
from seqcheck.targets.builtin.megatron_batch import LOADING_ONLY
from seqcheck.targets.builtin.megatron_dataset import packs_of
from seqcheck.targets.hf import tiny
from seqcheck.targets.hf.engines import Engine, cut_multiple
from seqcheck.trace import vocabulary
from seqcheck.trace.rows import token_rows
from seqcheck.trace.run import Run

Facts = dict[str, Any]


@dataclass(frozen=True)
class Seen:
    """A witness, as it ran."""

    runner: Runner
    run: Run

    @property
    def case(self) -> Case:
        return self.run.case

    @property
    def values(self) -> dict[str, Any]:
        return self.runner.spec.values(self.case)


def common(seen: Seen) -> Facts:
    layout, pad = seen.case.layout, seen.run.encoding.pad_ids[0]
    return {
        "values": seen.values,
        "layout": layout,
        "kind": seen.case.kind,
        "policy": seen.run.policy,
        "encoding": seen.run.encoding,
        "distributed": seen.runner.spec.needs_ranks,
        "engine": None,
        "pad": pad,
        "vocabulary": vocabulary,
        "size": max(vocabulary.FIRST_TRACED + seen.case.size + 2, pad + 1),
        "heads": tiny.heads_for(layout),
        "multiple": cut_multiple(layout),
        "chat_template": tiny.CHAT_TEMPLATE,
    }


def _rows(seen: Seen) -> Facts:
    return {"rows": token_rows(seen.run.source), "count": len(seen.run.source.rows)}


def _collators(seen: Seen) -> Facts:
    labelled = seen.run.encoding.supervise != "all"
    rows = token_rows(seen.run.source, "labels" if labelled else None)
    if seen.values["extra_key"]:
        rows = [row | {"example_id": index} for index, row in enumerate(rows)]
    return {"rows": rows}


def _trainer(seen: Seen) -> Facts:
    recipe = next((o.recipe for o in seen.run.observations if o.recipe), None)
    if recipe is None:
        raise Unsupported(
            "Its case is too large, or it ended before the trainer's config was made."
        )
    image = {"images": [Code('Image.new("RGB", (8, 8))')]} if seen.run.encoding.image else {}
    engine = Engine("ddp" if seen.case.layout.tp > 1 else seen.values["engine"], seen.case.layout)
    return recipe | {
        "rows": [row | image for row in recipe["rows"]],
        "arguments": recipe["arguments"] | {"output_dir": Code("tempfile.mkdtemp()")},
        "engine": engine if engine.is_distributed else None,
        "trained": any(o.model_input for o in seen.run.observations),
    }


def _loader(seen: Seen) -> Facts:
    count = sum(example.copies for example in seen.case.examples)
    return {"count": count, "engine": Engine("ddp", seen.case.layout)}


def _parallel(seen: Seen) -> Facts:
    engine = Engine(seen.values["engine"], seen.case.layout, configured=True)
    return _rows(seen) | {"engine": engine}


def _megatron_batch(seen: Seen) -> Facts:
    """A run that hangs leaves no record, so the loaders are run again without the broadcast."""
    loaded: list[Observation] = seen.runner.run(seen.case.with_options({LOADING_ONLY: True}))
    if len(loaded) < seen.case.layout.world_size:
        raise Unsupported("It crashes in the dataset. Check megatron.dataset for that.")
    batches: dict[str, tuple[list[int], Facts]] = {}
    for rank, observation in enumerate(loaded):
        for snapshot in observation.collated:
            batch = {
                key: Code(f"torch.tensor({array.tolist()}, dtype=torch.{array.dtype})")
                for key, array in snapshot.arrays.items()
            }
            if "attention_mask" in batch:
                rows, _, width, _ = snapshot.arrays["attention_mask"].shape
                batch["attention_mask"] = Code(
                    f"torch.ones({rows}, 1, {width}, {width}).tril() < 1"
                )
            batches.setdefault(repr(batch), ([], batch))[0].append(rank)
    return {"loaded": list(batches.values())}


def _megatron_dataset(seen: Seen) -> Facts:
    rows = token_rows(seen.run.source)
    return {"rows": rows, "packs": packs_of(rows, seen.values)}


FAMILIES: dict[str, tuple[str, Callable[[Seen], Facts]]] = {
    "transformers.collators": ("collators", _collators),
    "transformers.trainer": ("trainer", _trainer),
    "trl.sft": ("trainer", _trainer),
    "trl.dpo": ("trainer", _trainer),
    "trl.kto": ("trainer", _trainer),
    "trl.reward": ("trainer", _trainer),
    "trl.pack": ("pack", _rows),
    "accelerate.loader": ("loader", _loader),
    "accelerate.parallel": ("parallel", _parallel),
    "deepspeed.ulysses": ("ulysses", _rows),
    "megatron.batch": ("megatron_batch", _megatron_batch),
    "megatron.dataset": ("megatron_dataset", _megatron_dataset),
}
