# @package _global_
# The validation perplexity of one classic epoch on WikiText-2 (234), as soon as a CPU can.
defaults:
  - override /data: wikitext2
  - override /optimizer: fast
model:
  dropout: 0.0
  embedding_gain: 3
optimizer:
  learning_rate: 4e-3
  embedding_rate: 6
  sparse_rows: true
  betas: [0.5, 0.99]
  decay: 0.7
  candidates: 600
  weight_decay: 0.0
trainer:
  batch_size: 32
  max_steps: 550
