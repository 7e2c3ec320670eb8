"""The protocol core. It does no I/O: messages, completions and the time go in, effects come out."""
