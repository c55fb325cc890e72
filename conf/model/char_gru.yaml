# @package _global_
model:
  cell: gru
  level: char
  hidden_size: 256
  embedding_size: 64
  tied: false
  dropout: 0.1
trainer:
  sequence_length: 100
