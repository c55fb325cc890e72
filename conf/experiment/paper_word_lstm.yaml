# @package _global_
# The word LSTM that Chien, Zhang & Honey mapped (Gulordava et al.).
defaults:
  - override /data: gulordava
model:
  hidden_size: 650
  tied: false
trainer:
  batch_size: 128
  max_epochs: 40
