# @package _global_
# The word models of `make replicate`: 2 x 200 with the classic recipe. The vocabulary is capped,
# since the exact softmax is most of a step's cost. An epoch of WikiText-2 is 2,984 steps.
data:
  vocab_size: 5000
trainer:
  max_steps: 7500
  shuffle: true
  precision: auto
  validate_every: 300  # often enough for the plateau rule to cut the rate
  limit_val_batches: 0.25
probes:
  taggers: [pos, topic]
  steps: [0, 10, 30, 75, 150, 300, 600, 900, 1500, 2100, 3000, 3900, 4800, 5700, 6600, 7500]
