# @package _global_
# The validation perplexity of 40 classic epochs on WikiText-2 (106), in the time of under three.
defaults:
  - override /data: wikitext2
  - override /optimizer: fast
model:
  dropout: 0.26
optimizer:
  learning_rate: 3e-3
  embedding_rate: 2
  sparse_rows: true
  betas: [0.7, 0.995]
  warmup: 0.01
  decay: 0.7
  weight_decay: 0.022
  candidates: 3000
trainer:
  batch_size: 32
  max_epochs: 14
  validate_every: 3728  # two epochs
