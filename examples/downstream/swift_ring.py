"""Run on two ranks by test_commands.py: ms-swift's ring attention beside plain attention.

flash-attn needs a GPU. torch's own flash kernels for the CPU take and return the same tensors, so
they stand in for it, on one document in fp16. Rank 0 prints the relative errors as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from swift.sequence_parallel.zigzag_ring_attn import zigzag_ring_flash_attn_varlen_func

KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
KERNEL_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
TOKENS = 256


def heads_first(*tensors):
    return [tensor.transpose(0, 1)[None].contiguous() for tensor in tensors]


def forward(q, k, v, causal, softmax_scale, **_):
    out, sums = KERNEL(*heads_first(q, k, v), 0.0, causal, scale=softmax_scale)
    return out[0].transpose(0, 1), sums[0], None, None


def backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, causal, softmax_scale, **_):
    given = (*heads_first(dout, q, k, v, out), softmax_lse[None], 0.0, causal)
    gradients = KERNEL_BACKWARD(*given, scale=softmax_scale)
    for buffer, found in zip((dq, dk, dv), gradients, strict=True):
        buffer.copy_(found[0].transpose(0, 1))


if __name__ == "__main__":
    sys.modules["flash_attn.flash_attn_interface"] = SimpleNamespace(
        _flash_attn_varlen_forward=forward, _flash_attn_varlen_backward=backward
    )
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    chunks = torch.arange(TOKENS).chunk(4)
    own = torch.cat([chunks[rank], chunks[3 - rank]])
    torch.manual_seed(0)
    whole = torch.randn(3, TOKENS, 2, 16, requires_grad=True)
    of_output = torch.randn(TOKENS, 2, 16)
    plain = torch.nn.functional.scaled_dot_product_attention(*heads_first(*whole), is_causal=True)
    plain = plain[0].transpose(0, 1)
    plain.backward(of_output)
    shards = whole[:, None, own].detach().half().requires_grad_()
    bounds = torch.tensor([0, TOKENS])
    ring = zigzag_ring_flash_attn_varlen_func(*shards, bounds, TOKENS, causal=True)
    ring.backward(of_output[None, own].half())
    pairs = zip((ring, *shards.grad), (plain, *whole.grad), strict=True)
    errors = [((found[0] - due[own]).norm() / due[own].norm()).item() for found, due in pairs]
    if rank == 0:
        print(json.dumps(dict(zip(("output", "query", "key", "value"), errors, strict=True))))
    dist.barrier()
