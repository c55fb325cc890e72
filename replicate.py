"""Put both papers' claims to the test, over several models and seeds. See --help."""

from lm_dynamics.cli.main import replicate

if __name__ == "__main__":
    replicate()
