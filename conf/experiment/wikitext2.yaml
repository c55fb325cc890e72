# @package _global_
# Nearly the validation perplexity of 40 classic epochs on WikiText-2: 107.3, against 106.
defaults:
  - override /data: wikitext2
  - override /optimizer: fast
model:
  dropout: 0.25
optimizer:
  learning_rate: 3e-3
  embedding_rate: 2
  sparse_rows: true
  betas: [0.7, 0.995]
  warmup: 0.01
  decay: 0.7
  weight_decay: 0.03
trainer:
  batch_size: 32
  max_epochs: 10
  validate_every: 3728  # two epochs
