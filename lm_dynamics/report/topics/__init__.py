"""The sections of the pages. A module holds one topic: its figures, findings and tables."""
