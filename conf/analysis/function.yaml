# What the units do: minimal pairs, each unit's effect on them, unit features and context use.
# A quick timescale map goes beside them, if the text has enough trials for one.
function: all
require_map: false
untrained: false
resamples: 0
connectivity: false
feature_words: 32768
