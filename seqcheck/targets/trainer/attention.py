"""Which flash attention a trainer's search can run here."""

from typing import Any

from seqcheck.core.layout import Layout
from seqcheck.stand_ins import device
from seqcheck.targets.trainer import releases

FLASH = "flash_attention_2"


def is_flash(attention: str) -> bool:
    return attention.startswith("flash_attention")


def flash_attentions(model: Any, layout: Layout) -> list[str]:
    """Return the flash attentions that the model can use: on a GPU those that are installed, and
    on the CPU the one that has a stand-in."""
    import torch
    import transformers

    # A model is built with sdpa and then switched, so it must choose its kernel as it runs.
    switches = getattr(model, "_supports_attention_backend", model.config.model_type == "llama")
    supports = any(getattr(model, f"_supports_flash_attn{s}", False) for s in ("", "_2"))
    if layout.cp > 1 or not (switches and supports):
        return []
    if device.on_cpu():
        runs = releases.ONE_FLASH_LOADER.holds
        # In fp32, transformers takes the kernel's dtype from the attention's first Linear.
        runs &= any(isinstance(module, torch.nn.Linear) for module in model.base_model.modules())
        found = [FLASH] if runs else []
    else:
        found = [
            f"flash_attention_{n}"
            for n in (2, 3, 4)
            if getattr(transformers.utils, f"is_flash_attn_{n}_available", bool)()
        ]
    only = getattr(model, "_compatible_flash_implementations", None)
    return [name for name in found if only is None or name in only]
