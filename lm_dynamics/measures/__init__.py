"""The maths, on arrays."""
