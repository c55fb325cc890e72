# Slow directions: how long they remember, what they track and what holding them costs.
# A quick map of the single dimensions, and their features, go beside them.
directions: 5
function: [features]
untrained: false
resamples: 0
connectivity: false
