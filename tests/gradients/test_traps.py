"""The ways in which a hand-written bridge goes silently wrong.

Complex numbers and second order are in test_directions.py.
"""

import copy
import gc
import inspect
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from jax.experimental import io_callback

import dlbridge as dl
from tests.gradients.kits import (
    WAYS,
    Jax,
    TensorFlow,
    Torch,
    assert_close,
    callees_of,
    callers_of,
    leaf,
    taped,
    values,
    ways,
)

pytestmark = pytest.mark.filterwarnings("error::dlbridge.CapturedParameterWarning")
X = values(4, 3)


@pytest.mark.parametrize("grad", [False, True])
def test_input_may_be_written_to_as_soon_as_the_call_returns(grad):
    wrapped = dl.wrap(jax.jit(lambda x: (x @ x @ x).sum() + x.sum()), "jax")
    for _ in range(10):
        x = torch.ones(256, 256, requires_grad=grad)
        y = wrapped(x)
        x.detach().zero_()
        assert y.item() == pytest.approx(256**4 + 256**2, rel=1e-3)


@callees_of(Torch)
@pytest.mark.parametrize("hooks", [False, True])
def test_input_changed_before_backward(callee, hooks):
    x = leaf(X) * 1
    with torch.autograd.graph.save_on_cpu() if hooks else torch.enable_grad():
        y = dl.wrap(lambda x: x * x, callee.name)(x)
    x.mul_(10)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@callees_of(Torch)
def test_output_that_the_gradient_reads_changed_before_backward(callee):
    x = leaf(X)
    y = dl.wrap(callee.exp, callee.name)(x)
    y.mul_(10)
    try:
        y.sum().backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)  # noqa: PT017
    else:  # the callee kept a result of its own
        assert_close(x.grad, 10 * np.exp(X))


def test_output_that_the_gradient_does_not_read_may_be_changed():
    x = leaf(X)
    dl.wrap(jax.jit(lambda x: x * x - 0.25), "jax")(x).relu_().sum().backward()
    assert_close(x.grad, 2 * X * (X > 0.5))


def test_jitted_callee_keeps_no_residual_that_is_at_hand_or_cheap():
    x, weight = leaf(values(13, 11)), jnp.full((13, 11), 2, "float32")
    wrapped = dl.wrap(jax.jit(lambda x, weight: jnp.tanh(x * weight)), "jax")
    y = wrapped(x, weight)
    kept = {a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == x.shape}
    assert kept == {x.data_ptr(), weight.unsafe_buffer_pointer(), y.data_ptr()}
    y.sum().backward(retain_graph=True)
    assert_close(x.grad, 2 * (1 - y**2))
    with pytest.raises(RuntimeError, match=r"a result .* was modified"):
        y.mul_(2).sum().backward()


def test_jitted_callee_runs_a_loop_and_an_effect_once():
    calls = []

    def count(x):
        calls.append(x)
        return x

    def looping(x):
        body = lambda n: jax.pure_callback(count, n, n) + 1  # noqa: E731
        return x * jax.lax.while_loop(lambda n: n < 1, body, jnp.float32(0))

    def with_effect(x):
        return x * (io_callback(count, np.float32(0), jnp.float32(0)) + 1)

    for function in (looping, with_effect):
        calls.clear()
        assert Torch.first_grad(dl.wrap(jax.jit(function), "jax"), leaf(3.0)) == (1,)
        assert len(calls) == 1


@callees_of(Torch)
def test_results_and_gradients_never_share_memory(callee):
    a, b = leaf(values(16, 16)), leaf(values(16, 16))
    first, second = dl.wrap(lambda a, b: (a, a), callee.name)(a, b)
    assert len({a.data_ptr(), first.data_ptr(), second.data_ptr()}) == 3
    cotangent = torch.ones(16, 16)
    for _ in range(2):
        dl.wrap(lambda a, b: a + b, callee.name)(a, b).backward(cotangent)
    assert (a.grad == 2).all() and (b.grad == 2).all() and (cotangent == 1).all()


@pytest.mark.parametrize("callee", [Jax, TensorFlow])
def test_broadcast_cotangent_is_copied_and_audited(callee):
    x = leaf(X)
    with dl.audit() as log:
        dl.wrap(callee.sin, callee.name)(x).sum().backward()
    assert_close(x.grad, np.cos(X))
    assert [(copy.reasons, copy.nbytes) for copy in log.copies] == [(("layout",), X.nbytes)]


def test_audit_names_the_line_of_the_user():
    with dl.audit() as log:
        first = inspect.currentframe().f_lineno + 1
        dl.wrap(jnp.sin, "jax")(leaf(X)).sum().backward()
        jax.grad(lambda x: dl.wrap(torch.Tensor.sin_, "torch")(x).sum())(jnp.array(X))
    assert {(copy.file, copy.line - first) for copy in log.copies} == {(__file__, 0), (__file__, 1)}


@ways
def test_dropout_mask_is_the_same_in_both_passes(way):
    wrapped = dl.wrap(torch.nn.Dropout(0.5), "torch")
    x = values(256)
    torch.manual_seed(0)
    value, gradient = way(wrapped, x)
    after = torch.rand(1)
    torch.manual_seed(0)
    mask = torch.nn.functional.dropout(torch.ones(256), 0.5).numpy()
    assert_close([value, gradient], [(mask * x).sum(), mask])
    assert torch.rand(1) == after


def test_dropout_under_vmap_and_side_by_side():
    wrapped = dl.wrap(torch.nn.Dropout(0.5), "torch")

    def masks(x):
        y, pullback = jax.vjp(lambda x: jax.vmap(wrapped)(x) + 4 * wrapped(x), x)
        return y, pullback(x)[0]

    y, gradient = jax.jit(masks)(jnp.ones((3, 4096)))
    assert_close(gradient, y)
    assert len(np.unique(y, axis=0)) == 3 and len(np.unique(y)) == 4


@ways
def test_batch_norm_statistics_are_updated_once(way):
    norm = torch.nn.BatchNorm1d(3, affine=False)
    twin = copy.deepcopy(norm)
    _, gradient = way(dl.wrap(lambda x: norm(x).sin(), "torch"), X)
    assert_close(gradient, Torch.first_grad(lambda x: twin(x).sin().sum(), leaf(X)), 1e-3)
    assert_close(dict(norm.state_dict()), dict(twin.state_dict()))


def test_functional_batch_norm_is_updated_once():
    mean, variance = torch.zeros(3), torch.ones(3)
    norm = lambda x: torch.nn.functional.batch_norm(x, mean, variance, training=True)  # noqa: E731
    WAYS["jax.jit"](dl.wrap(norm, "torch"), X)
    assert_close(mean, 0.1 * X.mean(0))


def test_tensorflow_state_is_updated_once():
    calls = tf.Variable(0, trainable=False)

    def function(x):
        calls.assign_add(1)
        return tf.sin(x)

    assert_close(WAYS["jax.jit"](dl.wrap(function, "tensorflow"), X)[1], np.cos(X))
    assert calls.numpy() == 1


def test_tensorflow_dropout_is_right_or_refused():
    wrapped = dl.wrap(lambda x: tf.nn.dropout(x, 0.5), "tensorflow")
    x = torch.ones(64, requires_grad=True)
    y = wrapped(x)
    y.sum().backward()
    assert_close(x.grad, y)
    with pytest.raises(dl.BridgeError, match="cannot replay its RandomUniform"):
        torch.func.grad(lambda x: wrapped(x).sum())(x)


@pytest.mark.parametrize("callee", [Jax, TensorFlow])
def test_replay_that_gives_other_results_is_refused(callee):
    rng = np.random.default_rng(0)

    def noisy(x):
        return x * callee.array(rng.random(X.shape, np.float32))

    with pytest.raises(dl.BridgeError, match="gave other results"):
        torch.func.grad(lambda x: dl.wrap(noisy, callee.name)(x).sum())(leaf(X))
    unchecked = dl.wrap(noisy, callee.name, verify=False)
    assert torch.func.grad(lambda x: unchecked(x).sum())(leaf(X)).shape == X.shape


@ways
@pytest.mark.parametrize(
    "write",
    [torch.nn.ReLU(inplace=True), lambda x: x.view(-1)[:].clamp_(min=0).view(4, 3)],
    ids=["relu", "view"],
)
def test_callee_that_writes_to_its_argument(way, write):
    value, gradient = way(dl.wrap(write, "torch"), X - 0.6)
    assert_close([value, gradient], [np.maximum(X - 0.6, 0).sum(), 1.0 * (X > 0.6)])


@callers_of(Torch)
def test_callers_array_is_spared_a_write(caller):
    x, wrapped = caller.array(X - 0.6), dl.wrap(torch.nn.ReLU(inplace=True), "torch")
    for _ in range(2):
        with dl.audit() as log:
            y = wrapped(x)
        assert_close([y, x], [np.maximum(X - 0.6, 0), X - 0.6])
        # Python 3.10 keeps a call's arguments alive, so the result seems to be held elsewhere.
        again = [("requested",)] if sys.version_info < (3, 11) else []
        assert [copy.reasons for copy in log.copies] == [("read_only",), *again]


def test_write_that_starts_later():
    dropout = torch.nn.Dropout(0.5, inplace=True).eval()
    wrapped, x = dl.wrap(dropout, "torch"), jnp.ones(64)
    wrapped(x)
    dropout.train()
    wrapped(x)
    assert (x == 1).all()

    writes = []
    wrapped = dl.wrap(lambda x: x.add_(1) if writes else x + 1, "torch")
    wrapped(x)
    writes.append(True)
    with pytest.raises(dl.BridgeError, match="wrote to an argument"):
        wrapped(jnp.ones(64))


def test_writing_to_a_result_spares_what_the_callee_captured():
    constant, variable = jnp.ones(16), tf.Variable(tf.ones(16), trainable=False)
    dl.wrap(lambda x: constant, "jax")(torch.ones(1)).zero_()
    dl.wrap(lambda x: variable, "tensorflow")(torch.ones(1)).zero_()
    assert constant.sum() == variable.numpy().sum() == 16


def test_returned_parameter_is_not_shared_with_an_immutable_array():
    weight = torch.ones(16, 16)
    results = dl.wrap(lambda x: (weight, weight.T), "torch")(jnp.ones(1))
    wrapped = dl.wrap(lambda x: weight.detach()[:8], "torch")
    results = [*results, wrapped(jnp.ones(1)), wrapped(jnp.ones(1))]
    weight.zero_()
    assert all((y == 1).all() for y in results)


@pytest.mark.parametrize("way", [WAYS["jax"], WAYS["jax.jit"]])
def test_callee_that_takes_a_gradient_of_its_own(way):
    def forces(x):
        return torch.autograd.grad((x.requires_grad_() ** 3).sum(), x, create_graph=True)[0]

    wrapped = dl.wrap(forces, "torch")
    assert_close(way(wrapped, X), [3 * (X**2).sum(), 6 * X])
    assert_close(wrapped(jnp.array(X)), 3 * X**2)


def test_callee_under_torch_compile_is_compiled_and_has_all_derivatives():
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    wrapped = dl.wrap(torch.compile(lambda x: x.exp(), backend=counter, fullgraph=True), "torch")
    slope = jax.grad(wrapped)
    found = [slope(1.0), slope(1.0), jax.grad(slope)(1.0), jax.jvp(wrapped, (1.0,), (1.0,))[1]]
    assert_close(found, [np.e] * 4)
    assert counter.frame_count == 1


def test_tensorflow_function_that_computes_in_numpy_is_no_silent_zero():
    both = dl.wrap(lambda x: (tf.sin(x), np.sin(x)), "tensorflow")
    assert_close(Torch.first_grad(lambda x: both(x)[0].sum(), leaf(X)), np.cos(X))
    for way in (WAYS["jax"], lambda f, x: torch.func.grad(lambda x: f(x).sum())(leaf(x))):
        with pytest.raises(dl.BridgeError, match="no TensorFlow tensor"):
            way(lambda x: both(x)[1], X)


@ways
def test_captured_torch_parameter_is_reported(way):
    layer = torch.nn.Linear(3, 2)
    with pytest.warns(dl.CapturedParameterWarning, match=r"float32\[2, 3\].*no gradient") as caught:
        _, gradient = way(dl.wrap(layer, "torch"), X)
    assert caught[0].filename in (__file__, taped.__code__.co_filename)
    assert_close(gradient[0], layer.weight.sum(0))
    assert layer.weight.grad is None
    way(dl.wrap(layer.requires_grad_(False), "torch"), X)


@pytest.mark.parametrize("way", [WAYS["jax.jit"], lambda f, x: f(leaf(x))])
def test_captured_tensorflow_variable_is_reported(way):
    weight = tf.Variable([1.0, 2.0, 3.0])
    with pytest.warns(dl.CapturedParameterWarning, match=r"float32\[3\]"):
        way(dl.wrap(lambda x: x * weight, "tensorflow"), X)


def test_captured_dlbridge_variable_is_reported():
    weight = dl.Variable(np.float32([1, 2, 3]))
    with pytest.warns(dl.CapturedParameterWarning, match=r"float32\[3\]"):
        dl.wrap(lambda x: x * weight, "dlbridge")(leaf(X))


def test_dlbridge_variable_assigned_before_the_gradient():
    weight = dl.Variable(X.copy())
    with dl.GradientTape(persistent=True) as tape:
        y = dl.wrap(torch.square, "torch")(weight)
    assert_close(tape.gradient(y, weight), 2 * X)
    weight.assign(0.0)
    with pytest.raises(dl.BridgeError, match="written to since"):
        tape.gradient(y, weight)


def test_dlbridge_callee_cannot_write_to_its_argument():
    with pytest.raises(dl.BridgeError, match="read-only"):
        dl.wrap(lambda x: x.__setitem__(0, 1.0), "dlbridge")(torch.zeros(2))


def test_callees_own_array_that_wants_a_gradient_is_refused():
    with pytest.raises(dl.BridgeError, match="being traced or differentiated"):
        dl.wrap(torch.mul, "torch")(jnp.array(X), leaf(X))


def test_gather_in_either_role():
    rows = np.int32([0, 0, 2])
    expected = np.float32([[2], [0], [1], [0]]) * np.cos(X)
    wrapped = dl.wrap(lambda x, rows: tf.sin(tf.gather(x, rows)), "tensorflow")
    assert_close(
        Torch.first_grad(lambda x: wrapped(x, torch.tensor(rows)).sum(), leaf(X)), expected
    )
    sine = dl.wrap(jnp.sin, "jax")
    assert_close(taped(lambda x: tf.gather(sine(x), rows), tf.constant(X))[1], expected)


def test_sparse_gradient_of_an_embedding():
    lookup = dl.wrap(lambda w, i: torch.nn.functional.embedding(i, w, sparse=True), "torch")
    gradient = jax.grad(lambda w: lookup(w, jnp.array([1, 1])).sum())(jnp.array(X))
    assert gradient[:, 0].tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize("prepare", [lambda f: f, jax.jit])
def test_float64_stays_float64_in_jax_with_x64_off(prepare):
    x = leaf(np.float64([1 + 1e-12]))
    y = dl.wrap(prepare(lambda x: (x - 1) ** 2), "jax")(x)
    y.backward()
    assert y.dtype == torch.float64 and not jax.config.jax_enable_x64
    assert x.grad.item() == pytest.approx(2e-12, rel=1e-3, abs=0)


def test_float64_constant_beside_float64_operands_is_not_rounded():
    constant = np.float64([1 + 1e-12])
    assert dl.wrap(jnp.multiply, "jax")(leaf(np.ones(1)), constant).item() == constant[0]


@pytest.mark.parametrize("way", [WAYS["jax"], WAYS["jax.jit"]])
def test_float64_result_for_jax_warns(way):
    with pytest.warns(dl.PrecisionWarning):
        _, gradient = way(dl.wrap(lambda x: x.double().sin(), "torch"), X)
    assert_close(gradient, np.cos(X))


def test_integer_that_does_not_fit_jax_is_refused():
    wrapped = dl.wrap(lambda x: x.long() * 2**40, "torch")
    with pytest.raises(OverflowError):
        wrapped(jnp.ones(2))
    with pytest.raises(Exception, match="do not fit"):
        jax.jit(wrapped)(jnp.ones(2)).block_until_ready()


def test_once_differentiable_is_no_silent_zero():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    wrapped = dl.wrap(lambda x: Square.apply(x).sin(), "torch")
    assert_close(jax.jit(jax.grad(wrapped))(2.0), np.float32(4 * np.cos(4)))
    with pytest.raises(dl.BridgeError, match="once_differentiable"):
        jax.grad(jax.grad(wrapped))(2.0)
    with pytest.raises(NotImplementedError, match="jvp"):
        jax.jvp(wrapped, (2.0,), (1.0,))


@pytest.mark.parametrize("way", [WAYS["jax.jit"], WAYS["tf.function"]])
def test_exception_in_compiled_code_has_message_and_traceback(way):
    def picky(x):
        if x.max() > 0.9:
            raise KeyError("too large")
        return x

    with pytest.raises(Exception, match=r"(?s)(?=.*too large)(?=.*picky)"):
        jax.block_until_ready(way(dl.wrap(picky, "torch"), X + 1))


def test_argument_that_the_callee_keeps_outlives_xlas_buffer():
    kept = []
    wrapped = dl.wrap(lambda x: kept.append(x) or x * 2, "torch")
    step = jax.jit(lambda x: wrapped(x + 1) + 1)
    for value in range(4):
        step(jnp.full(4096, value, jnp.float32)).block_until_ready()
    assert [x.unique().tolist() for x in kept[-4:]] == [[1], [2], [3], [4]]


def test_xlas_buffers_are_lent_and_results_are_copied_in():
    seen = []
    step = jax.jit(dl.wrap(lambda x: seen.append(x.data_ptr()) or x * 2, "torch"))
    x = jnp.ones((1024, 1024))
    step(x).block_until_ready()
    with dl.audit() as log:
        step(x).block_until_ready()
    assert seen[-1] == x.unsafe_buffer_pointer()
    assert [copy.reasons for copy in log.copies if copy.nbytes == x.nbytes] == [("target_copies",)]


def test_jit_inside_torch_inside_jit_does_not_hang():
    inner = dl.wrap(jax.jit(lambda x: dl.wrap(torch.sin, "torch")(x @ x)), "jax")
    outer = dl.wrap(lambda x: inner(x * 2), "torch")
    step, x = jax.jit(jax.grad(lambda x: outer(x).sum())), np.full((128, 128), 0.01, np.float32)
    found = []
    thread = threading.Thread(target=lambda: found.append(np.asarray(step(x))), daemon=True)
    thread.start()
    thread.join(90)
    assert_close(found, np.full(x.shape, 8 * 1.28 * np.cos(4 * 1.28 * 0.01)), 1e-3)


def test_second_thread_stays_out_of_a_module_that_is_calling_another_framework():
    inside, may_leave, found = threading.Event(), threading.Event(), {}

    def wait(x):
        if not inside.is_set():
            inside.set()
            may_leave.wait(5)
        else:  # the second thread, with its own weights in place
            may_leave.set()
            first.join(5)
        return x

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return dl.wrap(wait, "numpy")(x) * self.weight

    apply, _ = dl.as_function(Scaled(1, 1, bias=False), "numpy")

    def run(weight):
        found[weight] = apply({"weight": np.full((1, 1), weight, "f4")}, np.ones(1, "f4")).item()

    first, second = (threading.Thread(target=run, args=[weight]) for weight in (2, 3))
    first.start()
    inside.wait(5)
    second.start()
    second.join(0.2)
    may_leave.set()
    first.join()
    second.join()
    assert found == {2: 2, 3: 3}


def torch_step():
    wrapped, x = dl.wrap(jax.jit(jnp.tanh), "jax"), leaf(X)
    return lambda: torch.autograd.grad(wrapped(x).sum(), x)


def jax_step():
    wrapped, x = dl.wrap(torch.tanh, "torch"), jnp.array(X)
    step = jax.jit(jax.grad(lambda x: wrapped(x).sum()))
    return lambda: step(x).block_until_ready()


@pytest.mark.parametrize("make", [torch_step, jax_step])
def test_memory_is_flat(make):
    step = make()

    def live_after(steps):
        for _ in range(steps):
            step()
        stats = dl.memory_stats()
        return np.array([stats.live_tensors, stats.live_exports, len(gc.get_objects(0))])

    live_after(10)
    gc.disable()  # nothing may wait for the collector
    try:
        before, after = live_after(10), live_after(300)
    finally:
        gc.enable()
    assert (after - before <= [8, 8, 100]).all()


def test_eager_jax_grad_leaves_no_activations_in_jaxs_caches():
    results = []

    def function(x):
        y = x.exp()
        results.append(weakref.ref(y.untyped_storage()))
        return y

    for _ in range(3):
        jax.grad(dl.wrap(function, "torch"))(1.0)
    if any(result() is not None for result in results[:2]):
        gc.collect()
    assert [result() for result in results[:2]] == [None, None]


def test_graph_lets_go_of_the_callees_residuals_after_backward():
    x = leaf(X)
    y = dl.wrap(tf.sin, "tensorflow")(x * 2)
    before = dl.memory_stats().live_exports
    y.backward(torch.ones_like(y), retain_graph=True)
    y.backward(torch.ones_like(y))
    assert_close(x.grad, 4 * np.cos(2 * X))
    x.grad = None
    assert dl.memory_stats().live_exports < before
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("rows", [4, 2**17])
def test_argument_that_is_kept_only_in_a_later_step_has_the_values_of_that_step(rows):
    log = {"on": False}
    wrapped = dl.wrap(lambda x: (log["on"] and log.update(x=x)) or x * 2, "torch")
    step = jax.jit(lambda x: wrapped(x + 1).sum())
    for value in range(5):
        log["on"] = value == 2
        step(jnp.full(rows, value, jnp.float32))
    assert log["x"].unique().tolist() == [3]


def test_captured_parameter_is_refused_if_its_own_framework_is_differentiating():
    rate = torch.nn.Parameter(torch.tensor(2.0))
    field = dl.wrap(lambda y: rate * y, "torch")
    euler = dl.wrap(lambda y: y + field(y), "jax")
    for _ in range(2):
        with pytest.raises(dl.BridgeError, match="would miss this use"):
            euler(leaf(X))
    with torch.no_grad():
        assert_close(euler(leaf(X)), 3 * X)


@ways
def test_module_in_evaluation_mode_is_a_constant_without_ceremony(way):
    layer = torch.nn.Linear(3, 2).eval()
    assert_close(way(dl.wrap(layer, "torch"), X)[1][0], layer.weight.sum(0))


def test_vmap_of_a_function_that_catches_errors():
    def guarded(x):
        try:
            return x * 2 if x > 0 else x
        except RuntimeError:
            return torch.tensor(-np.inf)

    assert jax.vmap(dl.wrap(guarded, "torch"))(jnp.array([1.0, -1.0])).tolist() == [2, -1]


def test_unused_result_with_an_infinite_slope_in_a_tensorflow_graph():
    both = dl.wrap(lambda x: (2 * x, x.sqrt()), "torch")
    assert_close(WAYS["tf.function"](lambda x: both(x)[0], 0 * X)[1], 0 * X + 2)


def test_writing_to_a_result_spares_a_constant_that_tensorflow_keeps():
    constant = tf.ones(16)
    dl.wrap(lambda x: constant, "tensorflow")(torch.ones(1)).zero_()
    assert constant.numpy().sum() == 16


@pytest.mark.parametrize("reentrant", [False, True])
def test_pytorchs_checkpoint_does_not_repeat_a_function_with_other_noise(reentrant):
    generator = np.random.default_rng(0)
    noisy = dl.wrap(lambda x: x * generator.random(), "jax")
    y = torch.utils.checkpoint.checkpoint(noisy, leaf(X), use_reentrant=reentrant)
    with pytest.raises(dl.BridgeError, match="run again by PyTorch's checkpoint"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::dlbridge.PrecisionWarning")
@pytest.mark.parametrize("function", [lambda x: x.double() * 1e300, lambda x: x.item() * 1e300])
def test_float_that_does_not_fit_jax_is_no_infinity(function):
    with pytest.raises(Exception, match="do not fit"):
        jax.jit(dl.wrap(function, "torch"))(1.0)
