"""Puts our hooks into the attack libraries and into PyTorch, and takes them out again.

`api.py` has the functions that users call. `registry.py` decides which library is to be patched,
and waits until the program imports it. `wrapper.py` is the one wrapper through which every attack
of a library then runs, and `replacements.py` can put each replaced name back.
"""
