"""The library calls that join measuring to storing and reporting. The commands use them too."""
