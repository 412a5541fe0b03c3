"""What a built trainer says about the batches that it will make. Nothing is run to learn it."""

from typing import Any

from seqcheck.core.layout import Layout
from seqcheck.core.policy import Policy
from seqcheck.trace.dataset import SamplerChain

_STOCK_COLLATORS = tuple(f"trl.trainer.{kind}_trainer" for kind in ("sft", "dpo", "kto", "reward"))


def layout_of(trainer: Any) -> Layout:
    accelerator = trainer.accelerator
    config = getattr(accelerator, "parallelism_config", None)
    tp, cp, sp = (getattr(config, f"{axis}_size", None) or 1 for axis in ("tp", "cp", "sp"))
    return Layout(dp=max(accelerator.num_processes // (tp * cp * sp), 1), tp=tp, cp=cp, sp=sp)


def tokenizer_of(trainer: Any) -> Any:
    processor = getattr(trainer, "processing_class", None)
    return getattr(processor, "tokenizer", processor)


def collator_library(trainer: Any) -> str:
    return type(trainer.data_collator).__module__.partition(".")[0]


def has_stock_collator(trainer: Any) -> bool:
    return collator_library(trainer) in ("trl", "transformers")


def scores_sequences(trainer: Any) -> bool:
    return any(cls.__name__ == "RewardTrainer" for cls in type(trainer).__mro__)


def samples_completions(trainer: Any) -> bool:
    return hasattr(trainer.args, "num_generations")


def policy_of(trainer: Any) -> Policy:
    """Return the policy that the trainer's config promises.

    A config's limits count only where TRL's own preparation and collator keep them.
    """
    args = trainer.args
    collator = trainer.data_collator
    strategy = getattr(args, "packing", False) and getattr(args, "packing_strategy", "wrapped")
    stock = type(collator).__module__.endswith(_STOCK_COLLATORS)
    skips = (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    mode: Any = "keep_start" if strategy else getattr(args, "truncation_mode", "keep_start")
    unsplit: Any = "drop" if scores_sequences(trainer) else "cut"
    return Policy(
        max_length=getattr(args, "max_length", None) if stock and not skips else None,
        truncation_mode=mode,
        overflow="split" if strategy == "bfd_split" else unsplit,
        pad_to_multiple_of=getattr(collator, "pad_to_multiple_of", None) if stock else None,
        cross_documents=strategy == "wrapped",
    )


def samplers_of(loader: Any) -> SamplerChain:
    """Return the layers of a loader that split its data between ranks."""
    splits = []
    layer = getattr(loader, "dl", loader)  # Ulysses wraps the loader
    while layer is not None:
        ranks = getattr(layer, "num_processes", None) or getattr(layer, "num_replicas", None)
        if isinstance(ranks, int) and ranks > 1 and not hasattr(layer, "collate_fn"):
            splits.append(ranks)
        inner = getattr(layer, "batch_sampler", None)
        layer = getattr(layer, "sampler", None) if inner is None else inner
    return SamplerChain(tuple(splits))
