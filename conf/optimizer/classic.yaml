# The defaults, as in both papers: SGD, cut on a plateau, with the exact softmax.
