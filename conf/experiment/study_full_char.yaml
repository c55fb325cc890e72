# @package _global_
# The character model of `make replicate`. Like Hahn & Baroni's, it reads lower case and no spaces.
defaults:
  - override /model: char_lstm
  - override /optimizer: fast
model:
  dropout: 0.0  # it reads the text only once
data:
  lowercase: true
  spaces: none
trainer:
  max_steps: 4200
  shuffle: true
  precision: auto
  limit_val_batches: 0.25
probes:
  taggers: [pos, topic]
  steps: [0, 10, 30, 75, 150, 300, 600, 1000, 1500, 2100, 2800, 3500, 4200]
