"""The papers' claims: tables in, statistics and verdicts out. docs/claims.md gives the rules."""
