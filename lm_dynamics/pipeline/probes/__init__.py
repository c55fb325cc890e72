"""What the probes of a snapshot share: the held-out words, the taggers, and the suite."""
