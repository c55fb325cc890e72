# `full`, with shorter passages and fewer refits: what the study of recipes runs.
conditions: [conjunction, position, sentence, shuffled]
matched_groups: 100
passage_tokens: 500
resamples: 100
scored_share: 1
ranking_tokens: null
