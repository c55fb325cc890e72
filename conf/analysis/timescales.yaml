# Only the main condition's curves and fits.
untrained: false
resamples: 0
connectivity: false
function: []
