# The default: the Wikipedia articles that the `sample` extra installs.
