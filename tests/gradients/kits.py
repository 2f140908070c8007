"""The four autodiff systems behind one set of names, so that a test is written once for all."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import dlbridge as dl
import dlbridge.ops as xp


class Torch:
    name = "torch"
    array = staticmethod(lambda x: torch.tensor(np.asarray(x)))
    sin, exp, tanh, sqrt, sum, real = map(
        staticmethod, (torch.sin, torch.exp, torch.tanh, torch.sqrt, torch.sum, torch.real)
    )

    @staticmethod
    def grad(f):
        def gradient(*args):
            args = [x if x.requires_grad else x.detach().requires_grad_() for x in args]
            return torch.autograd.grad(f(*args), args, create_graph=True)

        return gradient

    @staticmethod
    def first_grad(f, *args):
        args = [x.detach().requires_grad_() for x in args]
        return torch.autograd.grad(f(*args), args)

    @staticmethod
    def jvp(f, x, tangent):
        return torch.func.jvp(f, (x,), (tangent,))[1]


class Jax:
    name = "jax"
    array = staticmethod(jnp.array)
    sin, exp, tanh, sqrt, sum, real = map(
        staticmethod, (jnp.sin, jnp.exp, jnp.tanh, jnp.sqrt, jnp.sum, jnp.real)
    )

    @staticmethod
    def grad(f):
        return lambda *args: jax.grad(f, range(len(args)))(*args)

    @classmethod
    def first_grad(cls, f, *args):
        return cls.grad(f)(*args)

    @staticmethod
    def jvp(f, x, tangent):
        return jax.jvp(f, (x,), (tangent,))[1]


class TensorFlow:
    name = "tensorflow"
    array = staticmethod(tf.constant)
    sin, exp, tanh, sqrt, sum, real = map(
        staticmethod, (tf.sin, tf.exp, tf.tanh, tf.sqrt, tf.reduce_sum, tf.math.real)
    )
    tapes = tf

    @classmethod
    def grad(cls, f):
        def gradient(*args):
            with cls.tapes.GradientTape() as tape:
                tape.watch(list(args))
                y = f(*args)
            return tape.gradient(y, list(args))

        return gradient

    @classmethod
    def first_grad(cls, f, *args):
        return cls.grad(f)(*args)

    @staticmethod
    def jvp(f, x, tangent):
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            y = f(x)
        return accumulator.jvp(y)


class Dlbridge(TensorFlow):
    name = "dlbridge"
    array = staticmethod(lambda x: dl.to(np.asarray(x), "dlbridge", copy=True))
    sin, exp, tanh, sqrt, sum, real = map(
        staticmethod, (xp.sin, xp.exp, xp.tanh, xp.sqrt, xp.sum, xp.real)
    )
    tapes = dl

    @staticmethod
    def jvp(f, x, tangent):
        return dl.jvp(f, (x,), (tangent,))[1]


KITS = [Torch, Jax, TensorFlow, Dlbridge]


def over(names, cases):
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    ids = ["-calls-".join(kit.name for kit in row) for row in rows]
    return pytest.mark.parametrize(names, cases, ids=ids)


directions = over("caller, callee", list(itertools.permutations(KITS, 2)))
callers = over("caller", KITS)


def callees_of(caller):
    return over("callee", [kit for kit in KITS if kit is not caller])


def callers_of(callee):
    return over("caller", [kit for kit in KITS if kit is not callee])


def values(*shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng(seed).uniform(0.2, 1, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def numpy(x):
    x = dl.stop_gradient(x) if isinstance(x, dl.Tensor) else x
    return np.asarray(x.detach().resolve_conj() if isinstance(x, torch.Tensor) else x)


def assert_close(found, expected, tolerance=1e-4):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert numpy(one).shape == numpy(other).shape
        np.testing.assert_allclose(numpy(one), numpy(other), rtol=tolerance, atol=tolerance / 10)


def jitted(total, x):
    """It waits, since XLA may run the callee on another thread, and tests look at its effects."""
    return jax.block_until_ready(jax.jit(jax.value_and_grad(total))(jnp.array(x)))


def taped(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(f(x))
    return y, tape.gradient(y, x)


def leaf(x):
    return torch.tensor(x, requires_grad=True)


# How a caller may take the value and the gradient of a sum: with a kept graph, or by a replay.
WAYS = {
    "jax": lambda f, x: jax.value_and_grad(lambda x: f(x).sum())(jnp.array(x)),
    "jax.jit": lambda f, x: jitted(lambda x: f(x).sum(), x),
    "jax.checkpoint": lambda f, x: jitted(jax.checkpoint(lambda x: f(x).sum()), x),
    "tf.function": lambda f, x: tf.function(taped, autograph=False)(f, tf.constant(x)),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def layer(kit):
    """The same function in each framework."""
    return lambda x, w: kit.tanh(x @ w) * kit.sin(x)


def both(caller, callee, write=layer):
    """A function wrapped, and written natively."""
    return dl.wrap(write(callee), callee.name), write(caller)
