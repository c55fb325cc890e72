# @package _global_
# Chien, Zhang & Honey's GRU: the word LSTM's recipe, rate included, stopped early.
# At that rate theirs reached perplexity 349; optimizer.learning_rate=null takes our default.
defaults:
  - override /model: word_gru
  - override /data: gulordava
model:
  hidden_size: 650
  tied: false
optimizer:
  learning_rate: 20
trainer:
  batch_size: 128
  max_epochs: 10.5
