"""Trains MODEL on rows of 256 tokens, and writes the steps' time and the peak memory to FILE.

python real_steps.py MODEL VOCABULARY FILE STEPS, where VOCABULARY is a size or `own`. Under
torchrun it trains with ZeRO-3, and the figures are rank 0's.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, vocabulary, file, steps = sys.argv[1:]
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
if vocabulary != "own":
    model.resize_token_embeddings(int(vocabulary), mean_resizing=False)
tokenizer = AutoTokenizer.from_pretrained(name)
text = (Path(__file__).parents[1] / "docs/checking.md").read_text() * 4
rank = int(os.environ.get("RANK", 0))
rows = tokenizer(text, return_tensors="pt").input_ids[0, rank:][: int(steps) * 256].view(-1, 1, 256)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
engine = None
if "RANK" in os.environ:
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # It would compile C++.
    deepspeed.init_distributed("gloo")
    zero = {"stage": 3, "reduce_bucket_size": 10_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
began = time.perf_counter()
for ids in rows:
    if engine:
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
    else:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
seconds = time.perf_counter() - began
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
if not rank:
    Path(file).write_text(json.dumps({"seconds": seconds, "megabytes": megabytes}))
