# The defaults: concentration, and similarity to the POS, next-POS and topic taggers.
