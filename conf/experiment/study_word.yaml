# @package _global_
# The word models of `make replicate`: an epoch and a half of WikiText-2.
model:
  hidden_size: 128
data:
  vocab_size: 10000
trainer:
  max_steps: 4500
  validate_every: 250  # often enough for the plateau rule to cut the rate
