# @package _global_
# The start of a study_word run, where concentration comes to correlate with frequency.
model:
  hidden_size: 128
data:
  vocab_size: 10000
trainer:
  max_steps: 450
probes:
  taggers: [pos]  # for the word classes
  steps: [0, 15, 30, 59, 116, 228, 450]  # among those of study_word
