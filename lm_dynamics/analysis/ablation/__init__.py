"""What a model loses without a group of units."""
