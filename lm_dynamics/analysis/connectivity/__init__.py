"""Which units project strongly to which, and the controllers and integrators among them."""
