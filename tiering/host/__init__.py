"""A node that serves the engines of its host over a Unix socket, and their end of it."""
