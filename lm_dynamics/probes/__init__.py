"""What a model has learned at one step: one model in, rows of a table out."""
