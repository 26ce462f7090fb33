"""Decides which evaluation an attack's call belongs to, measures the call, and adds it up.

An evaluation is all the calls of one attack, with the same settings and on the same model. It
becomes one row of a report. `watched_call.py` takes a call through this package, and is the file
to read first.
"""
