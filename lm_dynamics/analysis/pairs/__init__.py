"""Minimal pairs, and what single units do for them."""
