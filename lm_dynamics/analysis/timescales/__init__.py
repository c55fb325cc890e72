"""Each unit's timescale: for how many tokens a change of context still shows in it."""
