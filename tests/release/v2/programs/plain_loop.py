"""Probe a model in a plain PyTorch loop, with one call a step."""

import torch
import torch.nn.functional as F
from torch import nn
from toy_corpus import WORDS, toy_corpus

import lm_dynamics


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(WORDS), 16)
        self.lstm = nn.LSTM(16, 32, num_layers=2, batch_first=True)
        self.out = nn.Linear(32, len(WORDS))

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0])


corpus, ids = toy_corpus()
windows = torch.tensor(ids).unfold(0, 36, 35)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), 0.01)

with lm_dynamics.Recorder(model, corpus, WORDS, "runs/plain-loop", steps=[0, 10, 30]) as recorder:
    for _ in range(100):
        batch = windows[torch.randint(len(windows), (20,))]
        loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        recorder.step(loss)

print(*lm_dynamics.Results.read("runs/plain-loop").findings(), sep="\n")
