"""ms-swift packs only under flash attention. On the CPU, plain torch stands in for its kernels."""

from transformers import PreTrainedModel

from seqcheck.stand_ins.flash_attention_kernels import use_plain_flash_kernels

use_plain_flash_kernels()
PreTrainedModel._flash_attn_can_dispatch = lambda *_, **__: True
