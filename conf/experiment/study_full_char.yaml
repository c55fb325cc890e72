# @package _global_
# The character model of `make replicate`: 2 x 256, in lower case. Hahn & Baroni's also reads no
# spaces (data.spaces=none), which raises the bits for each character by about a fifth.
defaults:
  - override /model: char_lstm
  - override /optimizer: fast
model:
  dropout: 0.0  # it reads less than one epoch
data:
  lowercase: true
trainer:
  max_steps: 3000
  shuffle: true
  precision: auto
  limit_val_batches: 0.25
probes:
  taggers: [pos, topic]
  steps: [0, 20, 75, 200, 500, 1000, 1500, 2000, 2500, 3000]
