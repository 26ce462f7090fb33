"""All that changes what a library returns. Private, and loaded by name.

Each library's module has `write_back(result, fixes)`, which puts the best points (M3) into the
library's result and keeps its types. There is one `Fix` for each batch of points in the result.
"""
