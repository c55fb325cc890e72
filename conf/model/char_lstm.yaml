# @package _global_
model:
  cell: lstm
  level: char
  hidden_size: 256
  embedding_size: 64
  embedding_gain: 17  # unit variance; at 1, SGD spends hundreds of steps on letter counts alone
  tied: false
  dropout: 0.1
trainer:
  sequence_length: 100
