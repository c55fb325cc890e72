# @package _global_
# Saphra & Lopez: a tied two-layer LSTM on Wikipedia, with the rate cut on a plateau.
# The width, vocabulary and length are our choices, and WikiText-103 stands in for their dump.
defaults:
  - override /data: wikitext103
model:
  hidden_size: 200
data:
  vocab_size: 50000
trainer:
  max_epochs: 10
probes:
  treebank: ewt
