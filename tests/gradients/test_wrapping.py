"""Arguments, results, their shapes, and bad input."""

import collections
import dataclasses
import enum
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from torch.autograd.functional import jacobian

import dlbridge as dl
from tests.gradients.kits import assert_close, values
from tests.support import run_python

X = values(4, 3)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class State:
    position: object
    name: str = "state"


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, content):
        self.content = content

    def tree_flatten(self):
        return (self.content,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_decorator_keeps_the_name_and_binds_as_a_method():
    class Model:
        scale = 3

        @dl.wrap("jax")
        def energy(self, x):
            """Some words."""
            return jnp.sum(x) * self.scale

    assert (Model.energy.__name__, Model.energy.__doc__) == ("energy", "Some words.")
    assert Model().energy(torch.ones(2)) == 6


def test_containers_keep_their_types():
    @dl.wrap(jax)
    def function(tree):
        state, box = tree["pair"]
        return collections.OrderedDict(pair=Pair(State(state.position * 2), Box(box.content * 3)))

    x = torch.ones(2, requires_grad=True)
    result = function({"pair": Pair(State(x), Box(x))})
    assert type(result) is collections.OrderedDict
    (result["pair"].first.position + result["pair"].second.content).sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_static_values_that_compare_equal_stay_apart():
    show = dl.wrap(lambda x, value: (x, repr(value)), "jax")
    for value in (1, True, 1.0, 0.0, -0.0, {1}, None):
        assert show(torch.ones(1), value)[1] == repr(value)


def test_static_value_that_changes_at_every_call():
    traces = []
    wrapped = dl.wrap(jax.jit(lambda x, t: traces.append(t) or x * t), "jax")
    for step in range(80):
        x = torch.ones(1, requires_grad=True)
        wrapped(x, step + 0.5).backward()
        assert x.grad == step + 0.5
    assert len(traces) == 1


def test_function_that_is_not_jitted_sees_values_and_python_state():
    scale = [2.0]
    wrapped = dl.wrap(lambda x: x * scale[0] if x.sum() > 0 else -x, "jax")
    gradient = torch.func.grad(lambda x: wrapped(x).sum())
    assert [gradient(torch.tensor(v)).item() for v in (1.0, -1.0)] == [2, -1]
    scale[0] = 5.0
    assert gradient(torch.tensor(1.0)) == 5


def test_jax_key_is_an_argument_like_any_other():
    noisy = jax.jit(lambda x, key: x * jax.random.normal(key, x.shape))
    wrapped = dl.wrap(noisy, "jax")
    for key in jax.random.split(jax.random.key(0)):
        x = torch.ones(3, requires_grad=True)
        wrapped(x, key).sum().backward()
        assert_close(x.grad, noisy(jnp.ones(3), key))


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_bfloat16(framework):
    wrapped, dtype = dl.wrap(lambda x: x * x, framework), torch.bfloat16
    gradient = torch.func.grad(lambda x: wrapped(x).sum())(torch.tensor([1.5], dtype=dtype))
    assert (gradient.dtype, gradient.item()) == (dtype, 3)


def test_callers_without_autodiff_and_the_callee_itself():
    wrapped = dl.wrap(lambda x: x * 2, "torch")
    assert type(wrapped(X)) is np.ndarray
    assert wrapped(torch.ones(1, requires_grad=True)).grad_fn.name() == "MulBackward0"


def test_shapes_that_cannot_be_inferred():
    def rank_two(x):
        return {"rows": x[x[:, 0].argsort()][:2] * 2, "all": x[x > 5]}

    x = jnp.array(X).at[0, 1].set(9)
    assert dl.wrap(rank_two, "torch")(x)["all"].shape == (1,)
    with pytest.raises(Exception, match=r"float32\[1\].*traced as.*float32\[0\].*outputs="):
        jax.block_until_ready(jax.jit(dl.wrap(rank_two, "torch"))(x))
    declared = {"all": np.empty(1, np.float32), "rows": jax.ShapeDtypeStruct((2, 3), "float32")}
    told = dl.wrap(rank_two, "torch", outputs=declared)
    assert_close(jax.jit(told)(x), dl.wrap(rank_two, "torch")(x))
    assert jax.jit(jax.grad(lambda x: told(x)["rows"].sum()))(x).sum() == 12


def test_function_that_needs_real_data():
    def strict(x):
        assert x.min() > 1, "not above one"
        return x.log()

    with pytest.raises(dl.BridgeError, match=r"(?s)not above one.*outputs="):
        jax.jit(dl.wrap(strict, "torch"))(jnp.full(2, 2.0))
    told = dl.wrap(strict, "torch", outputs=lambda x: x)
    assert jax.jit(jax.grad(lambda x: told(x).sum()))(jnp.full(2, 2.0)).tolist() == [0.5, 0.5]


def test_python_number_that_depends_on_data_is_not_frozen_by_a_trace():
    wrapped = dl.wrap(lambda x: (x, x.sum().item()), "torch")
    assert wrapped(jnp.ones(4))[1] == 4
    assert jax.jit(wrapped)(jnp.ones(4))[1] == 4


def test_one_compiled_function_tells_wrapped_functions_apart():
    torch.compiler.reset()
    whole = torch.__version__ >= (2, 13)  # before, a dataclass breaks the graph
    run = torch.compile(lambda f, x: f(State(x)), fullgraph=whole, backend="aot_eager")
    for scale in (2, 3):
        wrapped = dl.wrap(lambda s, scale=scale: Pair(State(s.position * scale), None), "jax")
        assert run(wrapped, torch.ones(1)).first.position == scale


def test_torch_is_imported_after_wrapping_and_dynamo_never_reads_sys_modules():
    """Dynamo walks each dict that it reads, and fails if a thread or a finalizer changes it."""
    run_python("""
        import sys
        double = dl.wrap(lambda x: x * 2, "numpy")
        assert double(np.ones(1)) == 2 and not {"torch", "jax"} & set(sys.modules)
        import torch
        torch._dynamo.config.compiled_autograd = True  # a self-test's backward pass would hang
        report = torch._dynamo.explain(lambda x: double(x))(torch.ones(1))
        assert (report.graph_count, report.graph_break_count) == (1, 0)
        read = [guard.name for guard in report.out_guards]
        assert any("structures" in name for name in read)
        assert not [name for name in read if "sys.modules" in name]
    """)


def test_torch_compile_does_not_freeze_a_jax_argument():
    torch.compiler.reset()
    wrapped = dl.wrap(lambda x, c: x * c, "jax")
    run = torch.compile(lambda x, c: wrapped(x, c), backend="aot_eager")
    assert [run(torch.ones(1), jnp.full(1, c)).item() for c in (2.0, 3.0)] == [2, 3]


def test_torch_compile_tells_other_arguments_apart():
    wrapped = dl.wrap(lambda x, c: c(x) if callable(c) else x * abs(getattr(c, "value", c)), "jax")
    closures = [lambda x, scale=scale: x * scale for scale in (2, 3)]
    for whole, cases in [(True, [enum.Enum("Size", {"two": 2}).two, 3j]), (False, closures)]:
        torch.compiler.reset()
        run = torch.compile(lambda x, c: wrapped(x, c), backend="eager", fullgraph=whole)
        assert [run(torch.ones(1), c).item() for c in cases] == [2, 3]
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"bind other objects before dl\.wrap"):
        torch.compile(wrapped, backend="eager", fullgraph=True)(torch.ones(1), closures[0])


def test_dynamo_stays_out_of_a_call_and_a_backward_pass_that_break_the_graph():
    traced = []

    def triple(x):
        traced.append(torch.compiler.is_dynamo_compiling())
        return x * 3

    boxed = dl.wrap(lambda box: triple(box.content), "numpy", vjp=lambda g, y, _: Box(triple(g)))
    in_torch = dl.wrap(triple, "torch")

    def step(x, other):
        boxed(Box(x)).backward()
        return in_torch(other)

    torch.compiler.reset()
    x = torch.ones(1, requires_grad=True)
    assert isinstance(torch.compile(step, backend="eager")(x, jnp.ones(1)), jax.Array)
    assert x.grad == 3 and traced == [False] * 3


def test_graph_from_another_process_is_refused_by_name():
    from dlbridge.gradients.backends.torch import custom_op  # noqa: F401

    with pytest.raises(dl.BridgeError, match="wrapped in another process"):
        torch.ops.dlbridge.call("call_0", [torch.ones(1)], [1], [1], [0])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: dl.wrap(jnp.sin), TypeError, "the framework that it is written in"),
        (lambda: dl.wrap("jax", jnp.sin), TypeError, "takes a function"),
        (lambda: dl.wrap(jnp.sin, "jxa"), ValueError, "Did you mean 'jax'"),
        (lambda: dl.wrap(jnp.sin, "pyarrow"), ValueError, "cannot wrap a function of pyarrow"),
        (lambda: dl.wrap(jnp.sin, "jax", vjp=jnp.cos), ValueError, "has its own autodiff"),
        (lambda: dl.wrap(np.sin, "numpy", vjp=3), TypeError, "must be a function"),
        (lambda: dl.wrap(jnp.add, "jax")(torch.ones(1), tf.ones(1)), TypeError, "mix tensorflow"),
        (lambda: dl.wrap(jnp.sin, "jax")(pa.array(["a"])), TypeError, "string"),
        (lambda: dl.wrap(jnp.sin, "jax")(torch.eye(2).to_sparse_bsr((1, 1))), TypeError, "blocks"),
        (lambda: dl.wrap(torch.sin, "torch")(jax.random.key(0)), TypeError, "key_data"),
        (lambda: dl.wrap(jnp.sin, "jax")(tf.ragged.constant([[[1.0], []]])), TypeError, "ragged"),
        (
            lambda: dl.wrap(jnp.sin, "jax")(torch.nested.nested_tensor([torch.ones(1)])),
            dl.BridgeError,
            "ragged|nested",
        ),
        (lambda: jax.jit(dl.wrap(torch.sin, "torch", outputs=(3,)))(X), ValueError, "no array"),
        (lambda: dl.wrap(lambda x: SimpleNamespace(x=x), "jax")(X), ValueError, "holds arrays"),
        (
            lambda: jacobian(dl.wrap(jnp.sin, "jax"), torch.ones(2), vectorize=True),
            NotImplementedError,
            "torch.func.jacrev",
        ),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, dl.BridgeError)
