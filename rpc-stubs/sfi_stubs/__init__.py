"""Generates the stubs through which a host calls a library in a fault domain.

| module | job |
|---|---|
| `readers` | a header or DWARF, and a module's exports, to the model |
| `model`, `abi` | types and functions, and how System V passes them |
| `marshalling` | what to copy for each pointer |
| `links` | the model to a description for calls from other domains |
| `printers` | the model to C, C++, Rust or Python |
| `support/`, `runtime` | what the C and C++ stubs, and the Python stubs, run on |
| `cli`, `load` | `sfi-stubs` and `sfi.load` |
"""
