"""All that we know about the attack libraries, with one folder for each.

A folder's `__init__` holds the library's `Integration`, and needs neither torch nor the library.
Its `attacks.py` is the adapter: it says what to hook, and reads a call of an attack into our own
terms. The modules beside the folders are what the adapters share.
"""
