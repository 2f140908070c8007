"""Each caller's own transforms, over each callee."""

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.autograd import forward_ad

import dlbridge as dl
from tests.gradients.kits import (
    Dlbridge,
    Jax,
    TensorFlow,
    Torch,
    assert_close,
    both,
    callees_of,
    values,
)

pytestmark = pytest.mark.filterwarnings("error::dlbridge.CapturedParameterWarning")
X, W = values(3, 3), values(3, 3, seed=1)


def total(f):
    return lambda x, w: (f(x, w) ** 2).sum()


def dual(f):
    def pushed(x, w):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, w), w)).tangent

    return pushed


def backward(f):
    def gradients(x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        f(x, w).backward()
        return x.grad, w.grad

    return gradients


def rows(f):
    return lambda x, w: f(x[None], w)


func = torch.func
IN_TORCH = {
    "grad": lambda f: func.grad(total(f), (0, 1)),
    "vmap": lambda f: func.vmap(rows(f), (1, None)),
    "vmap of grad": lambda f: func.vmap(func.grad(total(rows(f)), 1), (0, None)),
    "grad of vmap": lambda f: backward(total(func.vmap(rows(f), (0, None)))),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": lambda f: func.hessian(total(f)),
    "forward over forward": lambda f: lambda x, w: func.jacfwd(func.jacfwd(rows(f)))(x[0], w),
    "dual tensors": dual,
    "checkpoint": lambda f: backward(
        lambda x, w: torch.utils.checkpoint.checkpoint(total(f), x, w, use_reentrant=False)
    ),
    "inference mode": lambda f: torch.inference_mode()(lambda x, w: f(x + 0, w)),
}


@callees_of(Torch)
@pytest.mark.parametrize("name", IN_TORCH)
def test_in_torch(callee, name):
    x, w = torch.tensor(X), torch.tensor(W)
    assert_close(*[IN_TORCH[name](f)(x, w) for f in both(Torch, callee)])


@callees_of(Torch)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_gradcheck(callee, dtype):
    inputs = [torch.tensor(values(2, 2, dtype=dtype, seed=n), requires_grad=True) for n in (0, 1)]
    wrapped = dl.wrap(lambda x, w: callee.exp(x) * w, callee.name)
    assert torch.autograd.gradcheck(wrapped, inputs, check_forward_ad=True, fast_mode=True)
    real = dtype is np.float64
    assert torch.autograd.gradgradcheck(wrapped, inputs, check_fwd_over_rev=real, fast_mode=True)


@callees_of(Torch)
def test_torch_compile(callee):
    wrapped = dl.wrap(lambda p, scale: {"y": callee.sin(p[0] @ p[1]) * scale, "n": 1}, callee.name)

    def model(x, w, scale):
        result = wrapped([x * 2, w], scale=scale)
        return result["y"].sum() + result["n"]

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for count, scale in [(3, 2.0), (5, 0.5)]:
        x, w = (torch.tensor(a, requires_grad=True) for a in (values(count, 3), W))
        losses = [f(x, w, scale) for f in (compiled, model)]
        assert_close(*[(loss, torch.autograd.grad(loss, (x, w))) for loss in losses])


@pytest.mark.parametrize("name", ["grad", "jacfwd"])
def test_torch_func_under_torch_compile(name):
    wrapped, native = both(Torch, Jax)
    torch.compiler.reset()
    compiled = torch.compile(IN_TORCH[name](wrapped), fullgraph=True, backend="aot_eager")
    x, w = torch.tensor(X), torch.tensor(W)
    assert_close(compiled(x, w), IN_TORCH[name](native)(x, w))


def test_torch_compile_keeps_one_graph_for_all_batch_sizes():
    from torch._dynamo.testing import CompileCounterWithBackend

    wrapped = dl.wrap(lambda x: jnp.concatenate([x, x]) ** 2, "jax")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: wrapped(x), fullgraph=True, dynamic=True, backend=counter)
    for count in (2, 5, 7):
        x = torch.ones(count, requires_grad=True)
        y = compiled(x)
        y.sum().backward()
        assert y.shape == (2 * count,) and x.grad.tolist() == [4] * count
    assert counter.frame_count == 1


def test_make_fx_records_the_call_and_not_its_values():
    from torch.fx.experimental.proxy_tensor import make_fx

    wrapped, native = both(Torch, Jax)
    x, w = torch.tensor(X), torch.tensor(W)
    assert_close(make_fx(lambda x, w: wrapped(x, w))(x, w)(w, x), native(w, x))


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda c, _: (f(c, w), c.sum()), x, length=3)[0]


def pushed(f):
    return lambda x, w: jax.jvp(lambda x: f(x, w), (x,), (w,))[1]


IN_JAX = {
    "jit": jax.jit,
    "jit of grad": lambda f: jax.jit(jax.grad(total(f), (0, 1))),
    "grad of jit": lambda f: jax.grad(total(jax.jit(f)), (0, 1)),
    "jit of jvp": lambda f: jax.jit(pushed(f)),
    "vmap": lambda f: jax.vmap(rows(f), (1, None)),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(total(rows(f)), 1), (0, None))),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(rows(f), (0, None))), (0, 1)),
    "grad of scan": lambda f: jax.grad(total(scanned(f)), (0, 1)),
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(total(f)),
    "grad of jacfwd": lambda f: jax.jit(jax.grad(total(jax.jacfwd(f)), 1)),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(total(f))), (0, 1)),
}


@callees_of(Jax)
@pytest.mark.parametrize("name", IN_JAX)
def test_in_jax(callee, name):
    x, w = jnp.array(X), jnp.array(W)
    assert_close(*[IN_JAX[name](f)(x, w) for f in both(Jax, callee)])


@callees_of(Jax)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_check_grads(callee, dtype):
    wrapped, _ = both(Jax, callee, lambda kit: lambda x, w: kit.sin(x) * w)
    inputs = [jnp.array(values(3, 3, dtype=dtype, seed=n)) for n in (0, 1)]
    jax.test_util.check_grads(
        lambda *xs: wrapped(*map(jnp.asarray, xs)), inputs, order=2, eps=1e-2, atol=1e-2, rtol=1e-2
    )


def taped(f):
    return TensorFlow.grad(lambda x, w: tf.reduce_sum(f(x, w) ** 2))


def jacobian(f):
    def run(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x, w)
        return tape.jacobian(y, x)

    return run


ANY_ROWS = [tf.TensorSpec([None, 3]), tf.TensorSpec([3, 3])]
IN_TENSORFLOW = {
    "function": tf.function,
    "tape in function": lambda f: tf.function(taped(f), autograph=False),
    "tape around function": lambda f: taped(tf.function(f, autograph=False)),
    "nested tapes in function": lambda f: tf.function(
        taped(lambda x, w: taped(f)(x, w)[0]), autograph=False
    ),
    "unknown batch size": lambda f: tf.function(
        lambda x, w: taped(f)(x, w), ANY_ROWS, autograph=False
    ),
    "jacobian": jacobian,
}


@callees_of(TensorFlow)
@pytest.mark.parametrize("name", IN_TENSORFLOW)
def test_in_tensorflow(callee, name):
    x, w = tf.constant(X), tf.constant(W)
    assert_close(*[IN_TENSORFLOW[name](f)(x, w) for f in both(TensorFlow, callee)])


@callees_of(TensorFlow)
def test_tensorflow_variable_as_an_argument(callee):
    x, w = tf.constant(X), tf.Variable(W)
    gradients = []
    for f in both(TensorFlow, callee):
        with tf.GradientTape() as tape:
            y = f(x, w)
        gradients.append(tape.gradient(y, w))
    assert_close(*gradients)


@callees_of(Dlbridge)
def test_in_dlbridge(callee):
    x, w = Dlbridge.array(X), Dlbridge.array(W)
    wrapped, native = both(Dlbridge, callee)
    dl.check_gradients(wrapped, (x, w), order=2)
    traced = dl.trace(dl.grad(lambda x, w: dl.ops.sum(wrapped(x, w))))
    for pair in [(x, w), (w, x)]:
        assert_close(traced(*pair), dl.grad(lambda x, w: dl.ops.sum(native(x, w)))(*pair))
    with dl.Context(asynchronous=True):
        assert_close(dl.grad(lambda x: dl.ops.sum(wrapped(x, w)))(x), traced(x, w))


def test_tensorflows_xla_is_refused_by_name():
    compiled = tf.function(both(TensorFlow, Jax)[0], jit_compile=True)
    with pytest.raises(dl.BridgeError, match="Leave out jit_compile"):
        compiled(tf.constant(X), tf.constant(W))


@callees_of(Jax)
def test_linear_function_is_transposed_and_solved(callee):
    def linear(kit):
        return lambda w, x: (w * w) @ x + 2 * x

    def transposed(f, w, x):
        return jax.linear_transpose(lambda x: f(w, x), x)(x)[0]

    def solved(f, w, x):
        return jax.scipy.sparse.linalg.gmres(lambda x: f(w, x), x, restart=3)[0]

    x, w = jnp.array(X[:, :1]), jnp.array(W)
    for program in (transposed, solved) if callee is Torch else (transposed,):
        step = jax.value_and_grad(lambda w, f, program=program: (program(f, w, x) ** 2).sum())
        assert_close(*[step(w, f) for f in both(Jax, callee, linear)], 1e-3)


def test_function_that_draws_cannot_be_transposed():
    dropout = dl.wrap(torch.nn.Dropout(0.5), "torch")
    with pytest.raises(dl.BridgeError, match="neither be transposed"):
        jax.linear_transpose(dropout, X)(X)
