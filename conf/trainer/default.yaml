# The defaults: one device, float32.
