"""I1 to I6 and the set-up findings, from a recorder's sums. Knows no attack library."""
