"""The commands: the only code that knows Hydra, exit codes and the terminal."""
