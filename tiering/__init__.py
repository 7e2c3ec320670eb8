"""What an engine calls."""
