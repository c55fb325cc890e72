"""A corpus for training: tokenised, split, and cached as memory-mapped ids."""

from lm_dynamics.text.corpus.preparing import Corpus, prepare_corpus
from lm_dynamics.text.corpus.splits import HeldOut, Split

__all__ = ["Corpus", "HeldOut", "Split", "prepare_corpus"]
