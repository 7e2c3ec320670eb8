"""The fleet directory: who is alive, and who holds which keys, in Redis or Valkey."""
