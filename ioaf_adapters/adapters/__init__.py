"""One adapter per library: it reads an attack call and taps its model.

Each has a function `hooks(module)`, which lists what to replace once that module is imported.
"""
