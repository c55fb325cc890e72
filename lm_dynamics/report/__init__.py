"""Figures, findings, HTML pages and W&B logging, drawn from saved tables alone."""
