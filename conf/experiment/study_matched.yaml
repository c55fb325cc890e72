# @package _global_
# What the LSTMs, the transformer and the Mamba of `make replicate` share. An epoch of WikiText-2 is
# 2,040 steps. lm_dynamics/study/designs.py gives each its shape, and a grid its rate.
model:
  dropout: 0.0
data:
  vocab_size: 5000
optimizer:  # the exact softmax and no unigram bias, which would skip the first n-gram phase
  name: standard
  algorithm: adamw
  schedule: warmup_decay
  warmup: 0.02
  clip: 1.0
  weight_decay: 0.1
trainer:
  batch_size: 8
  sequence_length: 128
  max_steps: 5000
  shuffle: true
  validate_every: 2500
  limit_val_batches: 0.25
probes:
  taggers: [pos, topic]
  words: 20000
  steps: [0, 8, 16, 32, 64, 125, 250, 500, 1000, 1700, 2500, 3300, 4200, 5000]
