"""Proves that the installed libraries can train a tiny model, before any case is blamed."""

import tempfile
from importlib import import_module
from typing import Any

from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.stand_ins import device
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.trainer import releases
from seqcheck.targets.trainer.engines import (
    can_shard_beside_tp,
    reloaded,
)
from seqcheck.tiny.architectures import tiny_architecture
from seqcheck.tiny.models import (
    heads_for,
    tiny_model,
    tiny_tokenizer,
)
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word


def prove_set_up(job: Job) -> Any:
    """Map a dataset and run the tiny model, so that a broken installation is not a finding.

    Also refuse a layout that these releases cannot run, and do once what every forked rank would
    do again. Return the job's tiny model.
    """
    import datasets
    import torch

    import_module("seqcheck.exact.trainer_steps")
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    if device.on_cpu():  # This call imports DeepSpeed if it is installed, which may touch a GPU.
        import_module("accelerate.utils").extract_model_from_parallel(tiny_model())
    words = tiny_tokenizer()
    mapped = datasets.Dataset.from_list([{"text": f"{word(FIRST_TRACED)} {word(EOS)}"}]).map(
        lambda row: words(row["text"])
    )
    ids = torch.tensor(mapped[:]["input_ids"])
    if not tiny_model()(input_ids=ids, labels=ids).loss.isfinite():
        raise SetupFailed("The tiny model gives no finite loss with this transformers and torch.")

    layout = job.layout
    heads = heads_for(layout)
    # Built now: once ZeRO-3 is configured, transformers would shard every new model.
    architecture = tiny_architecture(str(job.settings.get("model_type", "llama")), heads)
    for attention in ("eager", "sdpa"):
        model = tiny_model(attention=attention, heads=heads, architecture=architecture)
    if layout.sp > 1:
        releases.TRAINS_WITH_ULYSSES.require("Ulysses")
    if layout.cp > 1 or layout.tp > 1:
        releases.TRAINS_WITH_CP_AND_TP.require("CP or TP in a trainer")
    if layout.tp > 1:
        if layout.cp > 1 and can_shard_beside_tp():
            raise Unsupported(
                f"transformers {versions('transformers')['transformers']} builds its own mesh for "
                "TP, which has no CP axis. Releases whose DistributedConfig has no fsdp_size take "
                "both."
            )
        with tempfile.TemporaryDirectory() as folder:
            reloaded(tiny_model(), folder)  # The first load compiles a thousand patterns.
    return model
