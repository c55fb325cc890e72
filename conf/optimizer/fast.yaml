# A good model sooner. How a model learns depends on the recipe: see docs/training.md.
name: fast
algorithm: adamw
schedule: warmup_decay
loss: sampled
decoder_bias: unigram
clip: 1.0
weight_decay: 0.05
