"""Gives transformers the plain flash kernels, in a process whose GPU is not pretended.

transformers still unpads the batch and chooses the boundaries. `seqcheck script` pastes this.
"""

import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch


def use_plain_flash_kernels() -> None:
    """Make transformers fetch the plain kernels in place of flash-attn's.

    The fake `flash_attn` module exists only during that fetch, so no other code finds it.
    """
    from transformers import modeling_flash_attention_utils as flash

    from seqcheck.stand_ins.gpu.flash_attention import flash_attn_func, flash_attn_varlen_func

    kernels: Any = SimpleNamespace(
        flash_attn_func=flash_attn_func,
        flash_attn_varlen_func=flash_attn_varlen_func,
        flash_attn_with_kvcache=None,
        pad_input=flash._pad_input,
        unpad_input=flash._unpad_input,
    )
    modules = {"flash_attn": kernels, "flash_attn.bert_padding": kernels}
    fetch = flash._lazy_imports

    def fetch_plain(*_: Any, **__: Any) -> Any:
        with (
            patch.dict(sys.modules, modules),
            patch.object(flash, "is_flash_attn_2_available", lambda: True),
        ):
            return fetch("flash_attention_2")

    flash._lazy_imports = fetch_plain
