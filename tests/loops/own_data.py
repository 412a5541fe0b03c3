"""Its own recurrent model and its own text, as [length, batch]. It needs only torch."""

import torch
from torch import nn

TEXT = b"the quick brown fox jumps over the lazy dog, and then it runs far away. " * 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(128, 24), nn.GRU(24, 48)
        self.head = nn.Linear(48, 128)

    def forward(self, ids):
        return self.head(self.rnn(self.embedding(ids))[0])


torch.manual_seed(0)
model, data = Model(), torch.tensor(list(TEXT)).view(3, -1).T
optimizer = torch.optim.RMSprop(model.parameters())
for start in range(0, len(data) - 1, 16):
    chunk = data[start : start + 17]
    inputs, targets = chunk[:-1], chunk[1:]
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
    optimizer.step()
    print("step", start // 16 + 1)
print("sum of weights", sum(parameter.double().sum() for parameter in model.parameters()).item())
