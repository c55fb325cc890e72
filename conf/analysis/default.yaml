# The conjunction condition with intervals, an untrained null, connectivity and ablation.
