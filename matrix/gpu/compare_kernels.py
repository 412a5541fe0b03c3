"""Compares each plain kernel with the real one on a GPU, in outputs and gradients.

A kernel that is not installed is named and left out. It exits 1 if any differs, or if none ran.
"""

import sys
from functools import partial
from importlib import import_module

import torch

from seqcheck.stand_ins.gpu import attention, deepspeed_ops, flash_attention

TOLERANCE = 0.02  # Of the largest value, in bf16.
BOUNDS = [0, 1, 70, 256]


def difference(real, plain, shape):
    """Return the largest relative difference in two attentions' outputs and gradients."""
    inputs = [torch.randn(shape, device="cuda").bfloat16().requires_grad_() for _ in range(3)]
    upstream = torch.randn_like(inputs[0])
    sides = []
    for kernel in (real, plain):
        out = kernel(*inputs)
        sides.append([out, *torch.autograd.grad(out, inputs, upstream)])
    return max(((a - b).abs().max() / a.abs().max()).item() for a, b in zip(*sides, strict=True))


def packed(kernel, **options):
    bounds = torch.tensor(BOUNDS, dtype=torch.int32, device="cuda")
    return lambda *inputs: kernel(*inputs, bounds, bounds, 186, 186, **options)


def flash():
    kernels = (import_module("flash_attn").flash_attn_func, flash_attention.flash_attn_func)
    options = {"causal": True, "window_size": (40, 0), "softcap": 5.0}
    return difference(*(partial(kernel, **options) for kernel in kernels), (2, 100, 2, 64))


def flash_varlen():
    modules = (import_module("flash_attn"), flash_attention)
    return difference(
        *(packed(m.flash_attn_varlen_func, causal=True) for m in modules), (256, 2, 64)
    )


def torch_varlen():
    modules = (import_module("torch.nn.attention.varlen"), attention)
    return difference(*(packed(m.varlen_attn, window_size=(-1, 0)) for m in modules), (256, 2, 64))


def flex():
    real = import_module("torch.nn.attention.flex_attention")
    mask = real.create_block_mask(
        lambda b, h, q, k: (k <= q) & (q - k < 150), 1, 1, 256, 256, "cuda"
    )
    kernels = (torch.compile(real.flex_attention), attention.flex_attention)
    return difference(*(partial(kernel, block_mask=mask) for kernel in kernels), (1, 2, 256, 64))


def adam(name, device):
    weight = torch.nn.Parameter(torch.randn(100, device=device))
    plain = [weight.detach().clone(), torch.zeros_like(weight), torch.zeros_like(weight)]
    kind = getattr(import_module("deepspeed.ops.adam"), name)
    try:
        optimizer = kind([weight], lr=0.1, weight_decay=0.1)
    except Exception as error:
        raise ImportError(f"it does not compile here: {error}") from None
    for step in (1, 2, 3):
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        deepspeed_ops.adam_step([weight.grad, *plain], step, True, True, 0.1, 0.9, 0.999, 1e-8, 0.1)
    return float((weight - plain[0]).abs().max())


COMPARISONS = {
    "flash-attn": flash,
    "flash-attn, packed": flash_varlen,
    "torch's variable-length attention": torch_varlen,
    "flex attention": flex,
    "DeepSpeed's fused Adam": partial(adam, "FusedAdam", "cuda"),
    "DeepSpeed's CPU Adam": partial(adam, "DeepSpeedCPUAdam", "cpu"),
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("The kernels were not compared: there is no GPU.")
    torch.manual_seed(0)
    found = []
    for name, compare in COMPARISONS.items():
        try:
            found.append(compare())
            print(
                f"{name}: differs by {found[-1]:.1e} on {torch.cuda.get_device_name()}", flush=True
            )
        except ImportError as error:
            print(f"{name}: not compared, {error}", flush=True)
    sys.exit(not (found and all(each <= TOLERANCE for each in found)))
