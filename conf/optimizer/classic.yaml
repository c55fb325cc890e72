# As in both papers: SGD, cut on a plateau, with the exact softmax. A recurrent model's default.
name: classic
algorithm: sgd
schedule: plateau
clip: 0.25
weight_decay: 0.0
