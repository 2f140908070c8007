"""Ops that wait for the test, or fail."""

import threading

import dlbridge as dl

PATIENCE = 30


class Gate:
    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def open_soon(self):
        threading.Timer(0.02, self.opened.set).start()


def _wait(xp, x, gate):
    gate.reached.set()
    assert gate.opened.wait(PATIENCE)
    return x + 0


def _fail_if_negative(xp, x):
    if (x < 0).any():
        raise ZeroDivisionError("injected")
    return x + 0


def _like(x, **_):
    return x.shape, x.dtype


held = dl.register_op("test_held", _wait, rule=_like)
fail_if_negative = dl.register_op("test_fail", _fail_if_negative, rule=_like, vjp=lambda g, *_: g)
