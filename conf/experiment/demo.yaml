# @package _global_
# What `make run` trains. With its analysis it must stay within five minutes on two cores.
model:
  hidden_size: 128
  dropout: 0.0  # two passes over the text are too few to overfit
data:
  vocab_size: 10000
# The papers' SGD, with a schedule and a softmax that suit so short a run.
optimizer:
  name: demo
  schedule: warmup_decay
  loss: sampled
  candidates: 800
  embedding_rate: 3
trainer:
  max_steps: 1200
  validate_every: 400
probes:
  steps: [0, 5, 20, 60, 120, 240, 360, 480, 720, 960, 1200]
  taggers: [pos, topic]
