import time


def wait_until(condition, timeout_s=30):
    """Poll until `condition()` is true, and return what it gave."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout_s} s: {condition}"
        time.sleep(0.002)
    return value
