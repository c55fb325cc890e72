"""What analyses ask of a model, and the kinds of model that provide it."""
