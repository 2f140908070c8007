"""grad, vjp and jvp in any nesting; custom rules; and the checker itself."""

import itertools

import numpy as np
import pytest

import dlbridge as dl
import dlbridge.ops as xp
from tests.eager.gates import no_collections

pytestmark = pytest.mark.usefixtures("no_leaks")

MODES = {
    "grad": dl.grad,
    "jvp": lambda f: lambda x: dl.jvp(f, (x,), (1.0,))[1],
    "vjp": lambda f: lambda x: dl.vjp(f, x)[1](1.0)[0],
}


@dl.custom_gradient
def exp_with_vjp(x):
    y = xp.exp(x)
    return y, lambda g: g * y


@dl.custom_gradient
def exp_by_numpy(x):
    """Its rules call the function itself, as those of a bridge to another framework do."""
    return np.exp(np.asarray(x)), lambda g: g * exp_by_numpy(x), lambda t: t * exp_by_numpy(x)


@pytest.mark.parametrize("exp", [xp.exp, exp_with_vjp, exp_by_numpy])
def test_third_derivatives_in_every_nesting(exp):
    for a, b, c in itertools.product(MODES.values(), repeat=3):
        assert a(b(c(lambda x: exp(2 * x) * x)))(0.0).item() == pytest.approx(12)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(MODES, repeat=2)))
def test_perturbations_are_not_confused(outer, inner):
    f = MODES[outer](lambda x: x * MODES[inner](lambda y: x + y)(x))
    assert f(1.0).item() == 1


@pytest.mark.parametrize("tape_is_outside", [True, False])
def test_a_tape_sees_how_tangents_are_computed(tape_is_outside):
    x = dl.Variable(2.0)
    tape, accumulator = dl.GradientTape(), dl.ForwardAccumulator(x, 1.0)
    first, second = (tape, accumulator) if tape_is_outside else (accumulator, tape)
    with first, second:
        y = x**3
    assert tape.gradient(accumulator.jvp(y), x).item() == 12


@no_collections()
def test_an_accumulator_keeps_no_history():
    x = dl.asarray(1.0)
    with dl.ForwardAccumulator({"x": x}, {"x": 1.0}) as accumulator:
        y, before = x * 1, dl.memory_stats().live_tensors
        for _ in range(100):
            y = y * 1.0
        assert dl.memory_stats().live_tensors == before
    other = xp.ones(())
    assert accumulator.jvp([y, other])[1] is None and accumulator.jvp(y).item() == 1
    assert accumulator.jvp(other, unconnected="zero").item() == 0


def test_signatures_are_those_of_jax():
    def f(params, x, *, scale):
        return scale * xp.sum(params["w"] * x), {"note": "aux"}

    x = np.array([1.0, 2.0])
    params = {"w": x, "unused": (3.0, None)}
    (value, aux), (by_params, by_x) = dl.value_and_grad(f, (0, 1), True)(params, x, scale=2)
    assert value.item() == 10 and aux == {"note": "aux"}
    assert by_params["w"].tolist() == by_x.tolist() == [2, 4]
    assert by_params["unused"][0].item() == 0 and by_params["unused"][1] is None
    assert dl.grad(f, -1, has_aux=True)(params, x, scale=1)[1] == aux

    y, pull_back, aux = dl.vjp(lambda x: ({"y": x * x, "n": xp.argmax(x)}, 7), x, has_aux=True)
    assert aux == 7 and pull_back({"n": None, "y": y["y"]})[0].tolist() == [2, 16]
    assert dl.jvp(lambda x: (x * x, 7), [x], [x], has_aux=True)[1].tolist() == [2, 8]


def test_a_branch_may_return_a_constant():
    for mode in MODES.values():
        assert [mode(lambda x: x if x > 0 else 0.0)(x).item() for x in (-1.0, 1.0)] == [0, 1]


def test_complex_gradients_point_uphill():
    assert dl.grad(lambda z: xp.abs(z) ** 2)(3 + 4j).item() == pytest.approx(6 + 8j)


MISUSES = [
    (lambda: dl.grad(xp.exp)(np.ones(2)), r"scalar, not float64\[2\]"),
    (lambda: dl.grad(xp.exp)(1j), "real floating scalar"),
    (lambda: dl.grad(xp.exp)(1), r"int64\[\] is not"),
    (lambda: dl.grad(xp.exp, 1)(1.0), "argnums=1"),
    (lambda: dl.grad(xp.exp, "x"), "argnums.*expected integers"),
    (lambda: dl.grad(xp.exp, has_aux=True)(1.0), "must return a pair"),
    (lambda: dl.grad(lambda x: x.item())(1.0), "returned a float"),
    (lambda: dl.jvp(xp.exp, 1.0, 1.0), "must be tuples"),
    (lambda: dl.jvp(xp.exp, (1.0,), (1.0, 2.0)), "tangents must be nested like"),
    (lambda: dl.jvp(xp.exp, (1.0,), (np.ones(2),)), r"a tangent is float64\[2\]"),
    (lambda: dl.custom_gradient(lambda x: x)(1.0), r"must return \(result, vjp\)"),
    (lambda: dl.register_gradient("exq", abs), "Did you mean 'exp'"),
    (lambda: dl.register_gradient(xp.exp, abs), "replace=True"),
]


@pytest.mark.parametrize(("call", "message"), MISUSES)
def test_misuse_is_named(call, message):
    with pytest.raises(dl.BridgeError, match=message):
        call()


def test_a_custom_rule_replaces_the_true_one():
    @dl.custom_gradient
    def straight_through(x):
        return xp.round(x), lambda g: g

    assert [mode(straight_through)(0.3).item() for mode in MODES.values()] == [1, 1, 1]


def test_custom_rules_with_containers_and_several_results():
    @dl.custom_gradient
    def f(pair, n, *, scale):
        a, b = pair["a"], pair["b"]

        def vjp(g):
            return {"b": g[0] * a * scale, "a": g[0] * b * scale + g[1]["sum"] * n}, None

        def jvp(t, _):
            return (t["a"] * b + a * t["b"]) * scale, {"sum": xp.sum(t["a"]) * n, "i": None}, None

        return (a * b * scale, {"sum": xp.sum(a) * n, "i": xp.argmax(a)}, "static"), vjp, jvp

    pair = {"a": np.array([1.0, 2.0]), "b": np.array([3.0])}
    assert f(pair, 3, scale=2)[2] == "static"
    dl.check_gradients(lambda pair: f(pair, 3, scale=2), (pair,), order=2)


def test_a_custom_function_cannot_lose_a_captured_gradient():
    w = dl.Variable(2.0)
    f = dl.custom_gradient(lambda x: (x * w, lambda g: g * w))
    assert dl.grad(f)(1.0).item() == 2
    with dl.GradientTape(), pytest.raises(RuntimeError, match="not a positional argument"):
        f(xp.ones(()))


def test_a_custom_function_cannot_hand_out_a_captured_tensor():
    w = dl.Variable(2.0)
    f = dl.custom_gradient(lambda x: (np.asarray(x) * np.asarray(w), lambda g: g * w))
    with dl.GradientTape(), pytest.raises(RuntimeError, match="not a positional argument"):
        f(xp.ones(()))


def test_a_vjp_outside_the_ops_gives_first_order_only():
    f = dl.custom_gradient(lambda x: (x * x, lambda g: 2 * np.asarray(g) * np.asarray(x)))
    assert dl.grad(f)(3.0).item() == 6
    with pytest.raises(RuntimeError, match="gradient would be cut"):
        dl.grad(dl.grad(f))(3.0)
    with pytest.raises(RuntimeError, match="has no jvp"):
        dl.jvp(f, (3.0,), (1.0,))


def test_what_a_rule_gives_goes_to_the_device_of_the_source():
    f = dl.custom_gradient(lambda x: (x * 2, lambda g: np.array(2.0)))
    assert dl.grad(f)(xp.ones((), device="cpu:1")).device == "cpu:1"


def test_the_results_of_a_users_rule_are_checked():
    op = dl.register_op("test_careless", lambda xp, a, b: a + b)
    dl.register_gradient(op, lambda g, y, a, b: g)
    with pytest.raises(RuntimeError, match="gave 1 gradients for 2 operands"):
        dl.grad(op)(1.0, 2.0)
    dl.register_gradient(op, lambda g, y, a, b: (xp.ones(3), g), replace=True)
    with pytest.raises(RuntimeError, match=r"gave float64\[3\] for a tensor of shape \(2,\)"):
        dl.vjp(op, np.ones(2), 2.0)[1](np.ones(2))


def test_the_checker_names_the_mode_and_the_worst_element():
    fault = np.zeros((2, 3))
    fault[1, 2], fault[0, 0] = 0.5, 0.01

    @dl.custom_gradient
    def wrong_in_reverse(x):
        return 2 * x, lambda g: g * (2 + fault), lambda t: 2 * t

    @dl.custom_gradient
    def wrong_at_second_order(x):
        return x * x, lambda g: 2 * g * dl.stop_gradient(x)

    x = np.ones((2, 3))
    dl.check_gradients(wrong_in_reverse, (x,), modes=["forward"])
    with pytest.raises(
        AssertionError, match=r"reverse .* output 0\[1, 2\] by input 0\[1, 2\]: 2.5,"
    ):
        dl.check_gradients(wrong_in_reverse, (x,))
    dl.check_gradients(wrong_at_second_order, (x,), order=1)
    with pytest.raises(AssertionError, match=r"derivative of the forward .* by input 0\["):
        dl.check_gradients(wrong_at_second_order, (x,), order=2)


def test_the_checker_finds_one_wrong_element_among_many_and_takes_float32():
    fault = np.arange(500) == 321
    f = dl.custom_gradient(lambda x: (x * 1, lambda g: g * (1 + fault)))
    with pytest.raises(AssertionError, match=r"output 0\[321\]"):
        dl.check_gradients(f, (np.ones(500),), order=1)
    dl.check_gradients(lambda x: xp.tanh(x) * x, (np.array([0.5, 1.5], np.float32),))
