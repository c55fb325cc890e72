# Downloaded on first use. data.vocab_size=null keeps all its words.
path: wikitext103
