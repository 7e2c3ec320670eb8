"""The `kvpeer` command, with its fault harness and benchmarks."""
