# What the model does, at each snapshot: minimal pairs, n-gram phases, word acquisition and recall,
# and with reading= and suites= those too. There is no timescale map, so it needs no trials.
enabled: false
function: [pairs]
probe: true
