"""Probe your own LightningModule, whatever its attributes are called, in your own Trainer."""

import pytorch_lightning as pl  # or: import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from toy_corpus import WORDS, toy_corpus

import lm_dynamics


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lookup = nn.Embedding(len(WORDS), 16)
        self.memory = nn.GRU(16, 32, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(32, len(WORDS))

    def forward(self, ids):
        return self.head(self.memory(self.lookup(ids))[0])

    def training_step(self, batch):
        return F.cross_entropy(self(batch[:, :-1]).mT, batch[:, 1:])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


corpus, ids = toy_corpus()
loader = DataLoader(torch.tensor(ids).unfold(0, 36, 35), batch_size=20, shuffle=True)
probes = lm_dynamics.ProbeCallback(corpus, WORDS, "runs/lightning-module", steps=[0, 10, 100])
trainer = pl.Trainer(
    max_steps=100, callbacks=[probes], default_root_dir="runs", enable_progress_bar=False
)
trainer.fit(Model(), loader)

metrics = lm_dynamics.Results.read("runs/lightning-module").metrics
print(metrics.query("metric == 'fixed_rank_cca' and group == 'pos' and layer == 1"))
