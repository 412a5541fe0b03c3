"""The traits in which Megatron-Core's releases differ. `seqcheck script` pastes these.

A trait is named by the `module` or `module:attribute` that came with it.
The name is looked for, and no version compared, since a checkout lies between releases.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

TRAINING_PACKAGE = "megatron.training"
"""0.17.0: the wheel holds megatron.training, and so SFTDataset."""
BROADCAST_IN_CORE = "megatron.core.utils:get_batch_on_this_tp_rank"
"""0.18.0: the TP broadcast moves to Megatron-Core, and takes packed batches of several rows."""
FLATTENED_PACKS = "megatron.core.utils:flatten_batch_for_packed_sequences"
"""0.19.0: a packed micro-batch is flattened to one row after the broadcast."""
DYNAMIC_CP = "megatron.core.parallel_state:get_dynamic_data_context_parallel_groups"
"""0.20.0: hybrid CP is renamed to dynamic CP."""
PADDING_CUT = "megatron.core.context_parallel"
"""0.20.0: `get_batches_on_this_cp_rank`, a CP cut that pads each document itself."""
HYBRID_MODEL = "megatron.core.models.hybrid"
"""`HybridModel`, which mixes Mamba and attention layers. Older releases have no Mamba case."""


def has_trait(trait: str) -> bool:
    """Return whether the loaded Megatron has one of the traits above."""
    module, _, attribute = trait.partition(":")
    return hasattr(import_module(module), attribute) if attribute else bool(find_spec(module))


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Return those of the arguments that the function takes in this release."""
    taken = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in taken}
