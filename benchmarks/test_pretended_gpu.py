"""What the pretended GPU adds to a training step. Each side runs in a process of its own."""

import subprocess
import sys
import time

import pytest

SHAPES = {"small": (256, 4, 256), "tiny": (64, 2, 32)}
"""A Llama's width, its layers, and the tokens in each of two rows."""


def best_step(device, width, layers, tokens):
    import torch

    if device == "cuda":
        from seqcheck.stand_ins.gpu.pretending import pretend_gpus

        pretend_gpus(has_limits=True)
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    seconds = []
    for _ in range(30):
        began = time.process_time()
        ids = torch.randint(2048, (2, tokens)).to(device)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.process_time() - began)
    return min(seconds)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_step(benchmark, record, shape):
    def measured(device):
        words = [sys.executable, __file__, device, shape]
        return float(subprocess.check_output(words, timeout=600))

    pairs = []
    benchmark.pedantic(lambda: pairs.append((measured("cpu"), measured("cuda"))), rounds=3)
    record("the step on the CPU", *map(min, zip(*pairs, strict=True)), 1 / 1.1)


if __name__ == "__main__":
    print(best_step(sys.argv[1], *SHAPES[sys.argv[2]]))
