# What `make replicate ARGS=study=full` runs on a run's snapshots: all that the claims and Q1 to Q4 need.
conditions: [conjunction, position, sentence, shuffled]
function: [pairs, effects, context]
random_contexts: 10
resamples: 100
ranking_tokens: null
effect_budget: 4
