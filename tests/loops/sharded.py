"""A sharded model, with accumulation. The third argument is fsdp1, fsdp2, or zero1 to zero3."""

import json
import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world, engine = dist.get_rank(), dist.get_world_size(), sys.argv[3]
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
rows = []
with open(sys.argv[2]) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = tokenizer.encode(
            record["completion"] + tokenizer.eos_token, add_special_tokens=False
        )
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

if engine == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cuda", (world,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
elif engine == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(model, device_id=rank, use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
if engine.startswith("zero"):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": int(engine[-1]), "reduce_bucket_size": 100_000},
    }
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

collate = DataCollatorForSeq2Seq(tokenizer)
for start in range(0, 48, 16):
    own = rows[start + rank : start + 16 : world]
    window = [collate(own[:4]), collate(own[4:])]
    count = sum((batch["labels"] != -100).sum() for batch in window)
    dist.all_reduce(count)
    for batch in window:
        loss = model(**batch, num_items_in_batch=count).loss * world
        if engine.startswith("zero"):
            model.backward(loss * len(window))
            model.step()
        else:
            loss.backward()
    if not engine.startswith("zero"):
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
