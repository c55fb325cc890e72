"""Train a recurrent language model and measure what it learns when. See --help."""

from lm_dynamics.cli.main import train

if __name__ == "__main__":
    train()
