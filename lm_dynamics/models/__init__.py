"""The recurrent language model, its losses and its scoring, as plain PyTorch."""
