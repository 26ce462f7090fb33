"""Hand-written attacks. No library describes them, so everything is read off what they do.

Values decide, and names only label. The constants here are heuristics, which hold on the loops in
tests/scripts and on the repositories in docs/auditing.md.
"""
