"""Gives a library's functions their types: the work of `sfi.load`, and what `sfi-stubs` builds on.

Each module uses only those in its own row and the rows above it.

| module | job |
|---|---|
| `description`, `model`, `abi`, `text` | types and functions, how System V passes them, and safe names |
| `expressions`, `lengths`, `rules`, `effects`, `marshalling` | what to copy for each pointer |
| `shipped` | the marshalling files that come with sfi |
| `links` | the model to a description for calls from other domains, and through proxies |
| `simplify` | as much of the rules as stubs can follow |
| `readers` | a header or DWARF, and a module's exports, to the model |
| `runtime` | what Python stubs run on |
| `python_printer`, `outputs` | the model to Python stubs, and writing files |
| `request`, `build`, `load` | `sfi.load`: its arguments, making a module and stubs, and caching them |
| `package` | `sfi.package`: what `load` built, as a package |
"""
