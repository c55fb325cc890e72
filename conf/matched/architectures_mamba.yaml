optimizer:
  learning_rate: 0.006
