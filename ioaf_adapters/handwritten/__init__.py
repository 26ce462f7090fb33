"""Finds and records hand-written attacks, and sees how a program scores an attack's results.

A hand-written attack belongs to no library, so nothing tells us its inputs, its labels or its
threat model. We work them out from what the program computes. A *query* is one forward pass of the
model. The subpackage `observing` reports each query, and the rest goes in five steps:

1. `origin` traces a query to its clean inputs, and `labels` to its labels.
2. `discovery` keeps the first queries on those inputs, until `following` shows them to be an
   attack. `named` does that for a function that the user has named.
3. `loop` records the attack's further queries, and `results` finds what it returns.
4. `threat_model` decides its norm and eps, and `attack` has the call measured.
5. `scoring` tells the evaluation how the program scores the results.

Steps 1 to 3 match rows by their values, with heuristics. A heuristic never gives the program's
accuracy: `evaluation.ledger` takes that only where it is observed, or where the program states it.
"""
