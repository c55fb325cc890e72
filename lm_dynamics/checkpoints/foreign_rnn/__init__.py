"""Recurrent models that other projects trained, read from their weights without their code."""
