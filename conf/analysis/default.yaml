# The conjunction condition with intervals, an untrained null, connectivity and ablation;
# word-swap windows, built-in agreement pairs, unit features and context use.
