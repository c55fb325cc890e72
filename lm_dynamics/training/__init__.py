"""Training with Lightning, and recording what a model learns while it trains."""
