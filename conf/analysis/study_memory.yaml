# What `make replicate` runs on a run's snapshots: `study_series`, with windows, slow directions and
# the groups that may carry distant context.
conditions: [conjunction, position, sentence, shuffled]
function: [windows, pairs, effects, context]
random_contexts: 10
normalisation_tokens: 10000
resamples: 100
ranking_tokens: null
effect_budget: 4
head_passages: 0
directions: 5
direction_passages: 0
carrier_passages: 256
