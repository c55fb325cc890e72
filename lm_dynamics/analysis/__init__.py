"""A model and a text in, tables out. stages.py lists the analyses, and pipeline.py runs them."""
