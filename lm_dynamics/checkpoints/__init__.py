"""Our checkpoint format, and the readers of other projects' models."""
