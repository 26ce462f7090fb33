"""Observes what a program does with its models. Nothing here decides what is an attack.

`queries` receives each module call and each PyTorch operation. `tap` makes a `query.Query` of each
pass from inputs to class scores, and passes the operations on to three modules:

- `heads` finds the part of the model that lies outside its modules, which `network` can replay.
- `comparisons` follows the scores to the program's comparison of predictions with labels.
- `projections` keeps the clamps and norms that may show a threat model.

This code runs at every PyTorch operation of the program, so it must stay cheap. It reads PyTorch's
own operations and graphs, and so is specific to that framework.
"""
