"""A plain training loop that knows nothing of seqcheck.

seqcheck run -- python examples/run/loop.py {model} {data}
seqcheck run -- python examples/run/loop.py {model} {data} --packed
seqcheck run -- python examples/run/loop.py {model} {data} --mean-of-means    # fails
"""

import argparse
import json

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
)

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("data")
parser.add_argument("--batch", type=int, default=8, help="rows in a micro-batch, of 16 in a step")
parser.add_argument("--packed", action="store_true")
parser.add_argument("--mean-of-means", action="store_true", help="a common mistake")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, use_cache=False).train()
collate = DataCollatorWithFlattening() if args.packed else DataCollatorForSeq2Seq(tokenizer)
rows = []
with open(args.data) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = tokenizer.encode(record["completion"], add_special_tokens=False)
        answer.append(tokenizer.eos_token_id)
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for start in range(0, len(rows), 16):
    step = rows[start : start + 16]
    batches = [collate(step[at : at + args.batch]) for at in range(0, len(step), args.batch)]
    targets = sum((batch["labels"] != -100).sum() for batch in batches)
    for batch in batches:
        if args.mean_of_means:
            loss = model(**batch).loss / len(batches)
        else:
            loss = model(**batch, num_items_in_batch=targets).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
