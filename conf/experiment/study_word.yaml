# @package _global_
# The word models of `make replicate ARGS=study=recipes`. An epoch of WikiText-2 is 2,984 steps.
model:
  hidden_size: 128
data:
  vocab_size: 10000
trainer:
  max_steps: 4500
  validate_every: 300  # often enough for the plateau rule to cut the rate
probes:
  taggers: [pos, topic]
