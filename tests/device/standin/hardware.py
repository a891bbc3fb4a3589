"""What a GPU's runtime keeps track of: the current device, and the work that was asked of it."""

import contextlib
import threading


class _State(threading.local):
    device = 0
    linalg = "ignore"
    log = None


state = _State()


def current():
    return state.device


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield value
    finally:
        setattr(state, name, before)


def use(index):
    return _setting("device", index)


def errstate(*, linalg):
    return _setting("linalg", linalg)


def watch():
    """Log events to a list: "launch", "kernel", "wait", and ("up" or "down", element count)."""
    return _setting("log", [])


def note(event):
    if state.log is not None:
        state.log.append(event)
