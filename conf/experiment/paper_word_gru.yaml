# @package _global_
# Chien, Zhang & Honey's GRU: the word LSTM's recipe, stopped early, but at our GRU's rate of 8.
# At the LSTM's rate of 20 its loss swings, and theirs reached only perplexity 349.
defaults:
  - override /model: word_gru
  - override /data: gulordava
model:
  hidden_size: 650
  tied: false
trainer:
  batch_size: 128
  max_epochs: 10.5
