"""Speed and memory. Run them all with `make bench`; docs/performance.md holds the figures."""
