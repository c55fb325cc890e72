# A good model sooner. AdamW and the unigram bias remove most of the correlation of gradient
# concentration with frequency: see docs/training.md.
name: fast
algorithm: adamw
schedule: warmup_decay
loss: sampled
decoder_bias: unigram
clip: 1.0
weight_decay: 0.05
