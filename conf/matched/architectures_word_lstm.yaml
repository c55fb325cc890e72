model:
  hidden_size: 160
  embedding_size: 128
