"""Trials, timescales, connectivity and ablation: one checkpoint in, tables out."""
