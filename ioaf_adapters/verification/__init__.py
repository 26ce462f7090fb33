"""This package checks a proof on the reviewer's own model and data, for `ioaf verify`.

It is meant to be read by whoever relies on it, so it imports nothing else of ours.

- `proof` reads the file, and refuses one that is malformed.
- `rules` says which sample an input is, and which points are allowed.
- `scoring` says whether a point fools the model.
- `check` applies those to each claim, and says whether it holds.
"""
