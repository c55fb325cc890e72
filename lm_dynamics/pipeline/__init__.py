"""What an analysis is, what it is given, and how its stages run over snapshots."""
