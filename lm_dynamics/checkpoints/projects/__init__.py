"""One file for each project whose checkpoints have conventions of their own."""
