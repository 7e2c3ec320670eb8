"""Where kvpeer is put to the test: faults between processes, a simulator, and benchmarks."""
