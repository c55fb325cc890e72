model:
  config: {initializer_range: 0.08}  # about 1/sqrt(width)
optimizer:
  learning_rate: 0.003
