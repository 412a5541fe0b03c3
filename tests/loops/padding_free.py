"""Examples share one row, and position_ids keep them apart. The head is never called."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]

optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for start in range(0, len(records), 12):
    ids, positions, trained = [], [], []
    for record in records[start : start + 12]:
        prompt, answer = tokenizer([record["prompt"], record["completion"]]).input_ids
        answer += [tokenizer.eos_token_id]
        ids += prompt + answer
        positions += range(len(prompt) + len(answer))
        trained += [False] * len(prompt) + [True] * len(answer)
    ids, trained = torch.tensor(ids), torch.tensor(trained)[1:]
    output = model.model(ids[None], position_ids=torch.tensor([positions]), use_cache=False)
    hidden = output.last_hidden_state[0, :-1][trained]
    logps = (hidden @ model.lm_head.weight.T).log_softmax(-1)
    loss = -logps.gather(1, ids[1:][trained, None]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
