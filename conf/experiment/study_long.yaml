# @package _global_
# The one longer run of `make replicate`, to see whether agreement across a distractor is learned:
# a 2 x 200 LSTM with the fast recipe, for twelve epochs of WikiText-2.
defaults:
  - override /optimizer: fast
data:
  vocab_size: 5000
optimizer:
  learning_rate: 3e-3
  candidates: 600
trainer:
  max_steps: 36000
  shuffle: true
  precision: auto
  validate_every: 6000
  limit_val_batches: 0.25
probes:
  taggers: [pos, topic]
  steps: [0, 30, 150, 600, 1500, 3000, 6000, 12000, 18000, 24000, 30000, 36000]
