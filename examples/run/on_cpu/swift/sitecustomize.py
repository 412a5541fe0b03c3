"""ms-swift packs only under flash attention. On the CPU, plain torch stands in for its kernels."""

from transformers import PreTrainedModel

from seqcheck.targets.flash_kernels import use_plain_flash_kernels

use_plain_flash_kernels()
PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
