"""The model walker, which alone knows what state a model can reach.

What a user passes as "the model" is seldom just an `nn.Module`. It may be a library's wrapper
around a closure, which calls a network and reads a global:

    BITS = 3
    model = lambda x: network(squeeze(x, BITS))

The walker starts at such an object and follows what it holds. `kinds` says what each object is,
and `parts` how to look inside it. On these two rest the answers to four questions:

| question | module | who asks |
| --- | --- | --- |
| Which model is this? | `outline`, `query_code` | `state_of`, and the digests in a report |
| What could a query change? | `reachable` | `core/isolation`, which puts it back afterwards |
| Which of that does its code write? | `writable` | the same, where copying all is not possible |
| Is a hook a part of the model? | `hooks` | the same, and the grouping of calls |

The first two go to different depths on purpose. The outline is taken at every call and is hashed
into stored files, so it must be quick and must never change. The reachable state must be complete,
so it grows whenever we learn of a further way to hold state.
"""
