"""From files to a model's tokens.

`sources` finds the files and `records` reads documents from them. `layout` joins lines into
paragraphs, `cutting` finds the words and `sentences` the sentences. A `Tokenizer` spells the words
as one model's tokens, and a `Vocabulary` numbers them. `reading` does all this in memory for an
analysis, and `corpus` does it on disk for training.
"""
