"""Bounds on what could exhaust memory, each far above real use."""

WORD_CHARACTERS = 100_000
"""One word."""

RECORD_CHARACTERS = 32_000_000
"""One JSON Lines record or one page of a MediaWiki dump."""

EXPANSION_RATIO = 200
"""Unpacked over packed size of a compressed file; text reaches 3 to 10."""

EXPANSION_FREE_BYTES = 64_000_000
"""Up to this unpacked size any ratio is accepted."""

COUNTED_TYPES = 2_000_000
"""Distinct tokens held while a vocabulary is counted."""

SMALL_FILE_BYTES = 1_000_000_000
"""A file that is read whole: a vocabulary, a treebank or stimuli."""
