import time


def eventually(condition, timeout=40):
    """Wait for something in another process, which offers no signal. Returns the condition's value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
