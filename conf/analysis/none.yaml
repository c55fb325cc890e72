# No timescale study: only the probes of a series, or the comparison of two models.
enabled: false
