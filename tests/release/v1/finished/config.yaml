out: finished
seed: 0
resume: false
model:
  cell: lstm
  level: word
  hidden_size: 8
  num_layers: 2
  embedding_size: null
  embedding_gain: 1.0
  tied: true
  dropout: 0.2
data:
  path: corpus.jsonl
  seed: 0
  vocab_size: 50000
  split: document
  encoding: null
  document_separator: null
  text_field: text
  topic_field: topic
  tokenized: null
  lines: auto
  lowercase: false
  spaces: null
  eos: null
optimizer:
  name: fast
  algorithm: adamw
  learning_rate: 0.006
  schedule: warmup_decay
  plateau_factor: 4.0
  warmup: 0.03
  decay: 0.5
  loss: sampled
  candidates: 1500
  decoder_bias: unigram
  clip: 1.0
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.99
  embedding_rate: 1.0
  sparse_rows: false
trainer:
  max_epochs: 10.0
  max_steps: 40
  batch_size: 8
  sequence_length: 12
  validate_every: 10
  log_every: 5
  precision: '32'
  accelerator: auto
  devices: 1
  num_nodes: 1
probes:
  enabled: true
  steps:
  - 0
  - 10
  - 40
  treebank: null
  taggers:
  - pos
  - topic
  labels: {}
  encoding: null
  shuffled: false
  custom: []
  passage_words: 48
  warmup: 4
  words: null
  variance: 0.99
  rank: 4
  concentration_tokens: 100000
  types: 20
  min_occurrences: 5
  max_occurrences: 8
  topics: 100
  tagger_width: 8
  tagger_steps: 15
checkpoint:
  every_n_steps: null
  every_minutes: 3.0
logger:
  name: none
  project: lm-dynamics
  entity: null
  run_name: null
  tags: []
  mode: auto
  log_checkpoints: false
