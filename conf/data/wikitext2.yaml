# Downloaded on first use, with all its 33,278 words.
path: wikitext2
vocab_size: null
