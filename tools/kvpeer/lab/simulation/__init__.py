"""Production tiers on a fake clock and network. docs/simulator.md says what runs and is checked."""
