"""Readers, tokenisers, vocabularies, splits and tags."""
