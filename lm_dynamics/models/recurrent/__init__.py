"""Stacks of recurrent cells: LSTMs, GRUs, plain RNNs and cells of your own."""
