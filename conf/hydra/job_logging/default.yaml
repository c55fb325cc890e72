# The commands set up their own messages.
root: null
