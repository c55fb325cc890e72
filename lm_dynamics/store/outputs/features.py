"""The tables on unit features and context use."""
