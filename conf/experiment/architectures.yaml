# @package _global_
# One tokeniser, the same tokens and one probe set for an LSTM, a transformer and a Mamba:
#   python train.py -m experiment=architectures model=word_lstm,transformer,mamba seed=1,2,3
# conf/matched gives each its size and its learning rate.
model:
  level: subword
  dropout: 0.0
data:
  vocab_size: 2048
optimizer:
  name: standard
  algorithm: adamw
  schedule: warmup_decay
  warmup: 0.1
  clip: 1.0
  weight_decay: 0.1
trainer:
  batch_size: 4
  sequence_length: 128
  max_epochs: 1
  shuffle: true
  validate_every: 350
probes:
  snapshots: 8
  concentration_tokens: 50000
  words: 20000
  taggers: [pos, topic]
