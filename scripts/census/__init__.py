"""Links and starts every shared object and program of many Debian packages. See docs/compatibility.md."""
