"""Trains MODEL for 16 steps of 256 tokens, and writes their time and the peak memory to FILE.

python real_steps.py MODEL VOCABULARY FILE, where VOCABULARY is a size or `own`.
"""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, vocabulary, file = sys.argv[1:]
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()
if vocabulary != "own":
    model.resize_token_embeddings(int(vocabulary), mean_resizing=False)
tokenizer = AutoTokenizer.from_pretrained(name)
text = (Path(__file__).parents[1] / "docs/checking.md").read_text() * 4
rows = tokenizer(text, return_tensors="pt").input_ids[0, : 16 * 256].view(16, 1, 256)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
began = time.perf_counter()
for ids in rows:
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
seconds = time.perf_counter() - began
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
Path(file).write_text(json.dumps({"seconds": seconds, "megabytes": megabytes}))
