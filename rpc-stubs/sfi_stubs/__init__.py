"""The command `sfi-stubs`. It builds on `sfi.stubs`, and `sfi` imports nothing from here.

| module | job |
|---|---|
| `cli` | the command line |
| `package_cli` | the command `sfi-package` |
| `printers` | the model to C, C++ or Rust |
| `support/` | what the C and C++ stubs run on |
| `model`, `runtime` | the names by which stored Python stubs of earlier releases find `sfi.stubs` |
"""
