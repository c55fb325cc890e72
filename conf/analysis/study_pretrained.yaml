# What `make replicate` runs on a pretrained model: the maps that C1 to C5 need.
conditions: [conjunction, position, sentence, shuffled]
function: []
connectivity: false
trials: 50
random_contexts: 3
normalisation_tokens: 4000
resamples: 50
