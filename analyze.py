"""Map a checkpoint's timescales and connections. See --help."""

from lm_dynamics.cli.main import analyze

if __name__ == "__main__":
    analyze()
