# Mamba2's blocks. They have no MLP, so it takes twice as many to match the transformer.
family: mamba2
hidden_size: 128
num_layers: 4
