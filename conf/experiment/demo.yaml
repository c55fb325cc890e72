# @package _global_
# What `make run` trains. With its analysis it must stay within five minutes on two cores.
model:
  hidden_size: 128
data:
  vocab_size: 10000
trainer:
  max_steps: 1200
  validate_every: 150
