# @package _global_
# The shape and alphabet size of the character LSTM that Chien, Zhang & Honey mapped (Hahn & Baroni).
# The corpus, the batch and the length of the run are our choices.
defaults:
  - override /model: char_lstm
  - override /data: wikitext103
model:
  hidden_size: 1024
  num_layers: 3
  embedding_size: 200
data:
  vocab_size: 63
  lowercase: true
  spaces: none
trainer:
  batch_size: 128
  max_epochs: 3
