# No timescales or connectivity. What remains is the probes of a series, and whatever compare=,
# analysis.ablate= and analysis.stages= ask for.
enabled: false
