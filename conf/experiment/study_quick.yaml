# @package _global_
# The model of `make replicate ARGS=study=quick`: a first look, in ten minutes on two cores.
defaults:
  - override /optimizer: fast
model:
  hidden_size: 64
  dropout: 0.0
data:
  vocab_size: 3000
optimizer:
  candidates: 400
  embedding_rate: 3
trainer:
  max_steps: 2000
  shuffle: true
probes:
  taggers: [pos, topic]
  steps: [0, 20, 75, 200, 500, 1000, 1500, 2000]
