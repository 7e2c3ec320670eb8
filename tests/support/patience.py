"""Timeouts that end nothing while a test runs.

Tests use the defaults, as users do. These are for a test that holds a load, a write or a peer
still on purpose, and looks at what happens meanwhile.
"""

PATIENT = {
    f"{name}_timeout_s": 600 for name in ("stall", "load", "handoff", "hold", "drain", "peer")
}
PATIENT_FLAGS = tuple(f"--{name.replace('_', '-')}={value}" for name, value in PATIENT.items())
