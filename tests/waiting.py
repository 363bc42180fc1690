import time


def wait_until(condition, timeout=60):
    """Poll until the condition gives a true value, and return that value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s: {condition}"
        time.sleep(min(0.02 + waited / 40, 0.1))  # a long wait leaves the processors to others
    return value
