# @package _global_
# The character model of `make replicate ARGS=study=recipes`. It reads lower case and no spaces.
defaults:
  - override /model: char_lstm
  - override /optimizer: fast
model:
  hidden_size: 128
data:
  lowercase: true
  spaces: none
trainer:
  max_steps: 1200
probes:
  taggers: [pos, topic]
