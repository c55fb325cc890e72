# `full`, with shorter passages and fewer refits: what `make replicate` runs.
conditions: [conjunction, position, sentence, shuffled]
matched_groups: 100
passage_tokens: 500
resamples: 100
