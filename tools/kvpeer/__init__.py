"""The `kvpeer` command. The library is `tiering`."""
