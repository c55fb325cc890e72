"""`make check-gpu`. docs/docker.md says what its table means."""
