"""torch's recipe for fp16, on a GPU if there is one: `python fp16_loop.py MODEL DATA`."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(device).train()
rows = []
with open(sys.argv[2]) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = tokenizer.encode(
            record["completion"] + tokenizer.eos_token, add_special_tokens=False
        )
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

collate = DataCollatorForSeq2Seq(tokenizer)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
# The scale starts too high, so that the first steps overflow and are skipped, as in a real job.
scaler = torch.amp.GradScaler(device, init_scale=2.0**20)
for start in range(0, len(rows), 4):
    with torch.autocast(device, torch.float16):
        loss = model(**collate(rows[start : start + 4]).to(device)).loss
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
