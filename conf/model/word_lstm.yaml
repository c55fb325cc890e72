# The defaults: 2 x 200, tied.
