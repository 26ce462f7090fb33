"""All that changes what an attack library returns. This package is private, and loaded by name.

Each library has a module here with two functions.

`write_back(result, fixes)` puts the best points of the attack's path (mitigation M3) into the
library's result, and keeps its types. There is one `Fix` for each batch of points in the result.

`examine(invocation, defects)` sees each attack before it runs, nested ones too, and notes the
library's known defects. If `defects.note` returns True, it fixes one by changing the invocation.
"""
