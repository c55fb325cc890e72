# The default: the run's own folder alone.
