"""This package checks a proof on the reviewer's own model and data, for `ioaf verify`.

It is meant to be read by whoever relies on it, so it imports nothing else of ours. It decides all
that the command prints. Read `check` first, which holds a claim against the data and the model. It
leaves three questions to short modules:

- `matching`: which of the claim's samples is this input?
- `threat`: may the attacker use this point?
- `scoring`: does this point fool the model?

`proof` only reads the file, and refuses one that is malformed.
"""
