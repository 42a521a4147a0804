"""Describes each function for calls from another domain, or through a proxy. `loader/marshal` reads the result.

A host that uses stubs can be given a pointer and decide for itself what to do with it. Here nobody is
there to decide, so a function is refused unless the header or the marshalling file accounts for every
pointer in it.

| module | job |
|---|---|
| `masks` | which bytes of each register count |
| `operands` | where the names in an expression are |
| `pointers` | how each pointer and struct passes |
| `functions` | functions and callbacks as a whole |

Python's stubs use `operands` for their own lengths, and sfi-runtime has no other module of these.
"""
