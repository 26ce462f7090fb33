"""Import hooks, the ledger of replaced names, the one safe wrapper, and status."""
