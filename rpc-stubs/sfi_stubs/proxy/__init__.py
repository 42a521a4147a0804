"""sfi-proxy: a shared object that stands in for a library. `loader/proxy` is what runs inside one.

| module | job |
|---|---|
| `shared_object` | finding a library, and reading its symbols and versions |
| `interface` | its description, from its headers and a marshalling file |
| `assembly` | the stubs and the version script |
| `build` | the module, and then the proxy |
| `check`, `draft` | what a program calls that has no description, and a first marshalling file |
| `cli` | the command line |
"""
