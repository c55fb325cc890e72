model:
  hidden_size: 160
  embedding_size: 128
  embedding_gain: 6
optimizer:
  learning_rate: 0.012
