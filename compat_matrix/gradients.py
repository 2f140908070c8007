"""A gradient's crossing: the producer differentiates through a function of the consumer's.

Natively, the function is called between two `from_dlpack`s. Through dlbridge, by `dl.wrap`.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import dlbridge as dl

from .cases import ALIGNED
from .errors import in_words, tidy
from .libraries import Library
from .report import Cell, Outcome


class _Autodiff(NamedTuple):
    grad: str
    """Defines `grad`, as JAX has it."""
    total: str
    """The sum of the real parts of `{0}`."""
    conjugates: bool = True
    """Whether a complex gradient is the conjugate of the derivative."""


_TORCH = """\
def grad(f):
    def gradient(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(f(x), x, create_graph=True)[0]
    return gradient"""
_TENSORFLOW = """\
def grad(f):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x, unconnected_gradients="zero")
    return gradient"""
_SYSTEMS = {
    "torch": _Autodiff(_TORCH, "{0}.real.sum()"),
    "jax": _Autodiff("grad = jax.grad", "{0}.real.sum()", conjugates=False),
    "tensorflow": _Autodiff(_TENSORFLOW, "tf.reduce_sum(tf.math.real({0}))"),
    "dlbridge": _Autodiff("grad = dl.grad", "dl.ops.sum(dl.ops.real({0}))"),
}


class _Case(NamedTuple):
    """The loss is the sum of x³, of which the consumer computes x²."""

    source: str
    derivative: str
    """With `{0}` for the sum of the gradient."""
    expected: str


_REAL = 'a = aligned([1.0, -2.0, 0.5], "float32")'
CASES = {
    "first-order": _Case(_REAL, "grad(loss)", "3 * a**2"),
    "second-order": _Case(_REAL, "grad(lambda x: {0})", "6 * a"),
    "complex-gradient": _Case(
        'a = aligned([1 + 2j, -0.5j], "complex64")', "grad(loss)", "3 * a**2"
    ),
}


@dataclass(frozen=True)
class Script:
    setup: str
    """Makes `x`, `expected`, `bridged` and `derivative`."""
    shared: str
    """Whether a plain call gave the function the caller's own memory."""
    values: str
    native: bool

    def __str__(self) -> str:
        lines = [
            self.setup,
            "y = derivative(x)",
            f'print("gradient:", {self.values})',
            'print("expected:", expected.tolist())',
            "bridged(x)",
            f'print("shared:", {self.shared})',
        ]
        return "\n".join(lines)


def cases(producer: Library, consumer: Library, device: str) -> list[str]:
    both = producer is not consumer and {producer.name, consumer.name} <= set(_SYSTEMS)
    return list(CASES) if both and device != "cuda_host" else []


def script(producer: Library, consumer: Library, name: str, device: str, way: str) -> Script:
    case, system, native = CASES[name], _SYSTEMS[producer.name], way == "native"
    imports = ["import numpy as np", "" if native else "import dlbridge as dl"]
    imports += [producer.imports, consumer.imports, ALIGNED]
    by_hand = f"def bridged(x):\n    x = square({consumer.takes})\n    return {producer.takes}"
    lines = [
        *dict.fromkeys(filter(None, imports)),
        system.grad,
        "",
        "seen = []",
        f"def square(x):  # in {consumer.name}\n    seen.append(x)\n    return x * x",
        by_hand if native else f"bridged = dl.wrap(square, {consumer.name!r})",
        f"def loss(x):  # in {producer.name}\n    return {system.total.format('(bridged(x) * x)')}",
        f"derivative = {case.derivative.format(system.total.format('grad(loss)(x)'))}",
        case.source,
        f"expected = np.conj({case.expected})"
        if system.conjugates
        else f"expected = {case.expected}",
        producer.makes[device],
    ]
    shared = f"{producer.pointer.format('x')} == {consumer.pointer.format('seen[-1]')}"
    return Script("\n".join(lines), shared, producer.reads, native)


def run(script: Script) -> Outcome:
    names: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(script.setup, names)
            with dl.audit() as log:
                exec("y = derivative(x)", names)
                exec("bridged(x)", names)
            values, expected = eval(script.values, names), names["expected"].tolist()
            shared = eval(script.shared, names)
        except Exception as error:
            return Outcome("refused", in_words(error))
    if np.shape(values) != np.shape(expected) or not np.allclose(values, expected, rtol=1e-5):
        return Outcome("wrong", f"the gradient {expected} came out as {values}")
    if shared and not log.copies:
        return Outcome("shared")
    if script.native:
        return Outcome("copied", "It gave no reason.")
    if not log.copies:
        return Outcome("wrong", "the pointers differ, but the audit shows no copy")
    copies = (f"{copy.array} to {copy.target} ({', '.join(copy.reasons)})" for copy in log.copies)
    reasons = dict.fromkeys(reason for copy in log.copies for reason in copy.reasons)
    return Outcome("copied", tidy("; ".join(dict.fromkeys(copies))), tuple(reasons))


def fault(cell: Cell, producer: Library, consumer: Library, case: str) -> str:
    """Every direction is promised."""
    return f"refused: {cell.dlbridge.message}" if cell.dlbridge.verdict == "refused" else ""
