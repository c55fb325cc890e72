# @package _global_
# The word LSTM that Chien, Zhang & Honey mapped (Gulordava et al.).
# Its 40 epochs are the classic recipe's.
defaults:
  - override /data: gulordava
model:
  hidden_size: 650
  tied: false
trainer:
  batch_size: 128
  max_epochs: 40
