"""Derivatives through assignments and in-place operators."""

import numpy as np
import pytest
import torch

import dlbridge as dl
import dlbridge.ops as xp

pytestmark = pytest.mark.usefixtures("no_leaks")

X = np.array([0.5, -1.0, 2.0])


def derivative(mode, f, x=X):
    """Of the sum of `f`, by each element."""
    if mode == "reverse":
        return dl.grad(lambda x: xp.sum(f(x)))(x.copy()).tolist()
    return [dl.jvp(lambda x: xp.sum(f(x)), (x.copy(),), (t,))[1].item() for t in np.eye(x.size)]


both_modes = pytest.mark.parametrize("mode", ["reverse", "forward"])


def fill_a_buffer(x):
    buffer = xp.zeros((2, 3), dtype=x.dtype)
    column = buffer[:, 1]
    buffer[0] = x
    buffer[1][::-1][1:] = x[:2] ** 2
    return column * xp.sum(buffer)


def recurrence(x):
    h = xp.ones(4, dtype=x.dtype)
    for i in range(3):
        h[i + 1] = xp.sin(h[i]) * x[i]
    return h


def repeated_index(x):
    y = x * 2
    y[[0, 2, 0]] = x * x
    return y


def masked_and_broadcast(x):
    y = xp.stack([x, x * x])
    y[xp.real(y) > 1.5] = x[0]
    y[:, :1] = xp.reshape(x[1], (1, 1, 1))
    return y


def overlapping(x):
    y = x * x
    y[1:] = y[:-1]
    y *= y[::-1]
    return y


def seen_by_every_name(x):
    y = same = x + 1
    tail = y[1:]
    y *= x
    tail /= x[:2]
    y **= 2
    y[0] -= x[2]
    return same * xp.sum(tail)


def operator_on_a_saved_result(x):
    y = xp.exp(x)
    y += x
    y *= y
    return y


def accumulate(x):
    total = xp.zeros((), dtype=x.dtype)
    for value in x:
        total += value
        total *= value
    return total


def matrix_product(x):
    y = xp.stack([x, x * x, xp.sin(x)])
    y @= y.T
    return xp.broadcast_to(y, (2, 3, 3))


def two_imports(x):
    memory = np.zeros(3, x.dtype)
    first, second = dl.asarray(memory), dl.asarray(memory[1:])
    first[...] = x * x
    return second * memory[:2]


def nothing_selected(x):
    y = xp.exp(x)
    y[xp.isnan(y)] = 0
    y[[]] = 0
    return y


PROGRAMS = [
    fill_a_buffer,
    recurrence,
    repeated_index,
    masked_and_broadcast,
    overlapping,
    seen_by_every_name,
    operator_on_a_saved_result,
    accumulate,
    matrix_product,
    two_imports,
    nothing_selected,
]


@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.parametrize("x", [X, X + 0.3j], ids=["real", "complex"])
def test_against_finite_differences(f, x):
    np.testing.assert_allclose(dl.vjp(f, x)[0], f(dl.asarray(x)))
    dl.check_gradients(f, (x,), order=2)


@pytest.mark.parametrize("f", PROGRAMS)
def test_in_an_asynchronous_context_and_in_bfloat16(f):
    expected = derivative("reverse", f)
    with dl.Context(asynchronous=True):
        assert derivative("reverse", f) == pytest.approx(expected)
    narrow = dl.grad(lambda x: xp.sum(f(x)))(dl.asarray(X, dtype="bfloat16"))
    assert narrow.dtype == "bfloat16" and narrow.tolist() == pytest.approx(expected, rel=0.1)


MASK = np.array([[True, False, False], [False, True, True], [False, False, True]])
VIEWS = [
    lambda m, a: a,
    lambda m, a: a.mT,
    lambda m, a: a[None][0],
    lambda m, a: m.reshape(m.reshape(a, (9,)), (3, 3)),
]
KEYS = [..., 0, (slice(None), 2), (1, 1), slice(1, None), (slice(0, 3, 2), slice(1)), [2, 0], MASK]
RESULTS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a - 2,
    lambda m, a, b: m.zeros_like(a),
    lambda m, a, b: m.sin(a) * 0.5,
    lambda m, a, b: m.tanh(a),
    lambda m, a, b: a * b,
]
WRITES = [
    lambda a, key, b: a.__setitem__(key, b[key] + 0),
    lambda a, key, b: a.__setitem__(key, b[0, 1] + 0),
    lambda a, key, b: a.__setitem__(key, 0.5),
    lambda a, key, b: a.__setitem__(key, a[key].__iadd__(b[key] + 0)),
    lambda a, key, b: a[key].__isub__(b[key] + 0),
    lambda a, key, b: a[key].__imul__(b[key] + 0),
    lambda a, key, b: a[key].__itruediv__(2 + (b[key] + 0) ** 2),
]


def random_program(seed):
    plan = np.random.default_rng(seed).integers(0, 840, (10, 5))

    def program(m, x):
        values = [m.asarray(np.ones((3, 3))), x + 0]
        for action, which, key, i, j in plan:
            a, b = values[i % len(values)], values[j % len(values)]
            if action % 4 == 0:
                values.append(VIEWS[which % len(VIEWS)](m, a))
            elif action % 4 == 1:
                values.append(RESULTS[which % len(RESULTS)](m, a, b))
            else:
                WRITES[which % len(WRITES)](a, KEYS[key % len(KEYS)], b)
        return sum(m.sum(m.cos(value * n)) for n, value in enumerate([*values, x], 1))

    return program


def test_random_programs_against_pytorch():
    """Whatever PyTorch differentiates we do too, and what only we do is right."""
    x, v = np.random.default_rng(0).standard_normal((2, 3, 3))
    agreed = refused = 0
    for program in map(random_program, range(300)):

        def f(x, program=program):
            return program(xp, x)

        slope = (f(dl.asarray(x + 1e-6 * v)) - f(dl.asarray(x - 1e-6 * v))).item() / 2e-6
        assert dl.jvp(f, (x,), (v,))[1].item() == pytest.approx(slope, abs=1e-5)
        leaf = torch.tensor(x, requires_grad=True)
        try:
            (first,) = torch.autograd.grad(program(torch, leaf), leaf, create_graph=True)
            (second,) = torch.autograd.grad(first, leaf, torch.tensor(v))
        except RuntimeError as error:
            if "place operation" not in str(error):
                raise
            try:
                assert np.vdot(dl.grad(f)(x), v) == pytest.approx(slope, abs=1e-5)
            except dl.BridgeError:
                refused += 1
            continue
        np.testing.assert_allclose(dl.grad(f)(x), first.detach(), atol=1e-10)
        np.testing.assert_allclose(dl.jvp(dl.grad(f), (x,), (v,))[1], second, atol=1e-9)
        np.testing.assert_allclose(dl.vjp(dl.grad(f), x)[1](v)[0], second, atol=1e-9)
        agreed += 1
    assert agreed > 150 and refused > 20


def test_an_assignment_to_a_saved_value_is_an_error():
    def f(x):
        y = xp.exp(x)
        y[0] = 0
        return y

    with pytest.raises(RuntimeError, match=r"gradient of exp needs float64\[3\] as it was"):
        derivative("reverse", f)
    assert derivative("forward", f) == [0, *np.exp(X[1:])]


@both_modes
def test_an_argument_is_never_written_to(mode):
    def shifted(x):
        x += 1
        return x * x

    assert derivative(mode, shifted) == (2 * X + 2).tolist()
    assert dl.grad(lambda x: dl.grad(shifted)(x) * x)(3.0).item() == 14
    with pytest.raises(RuntimeError, match="input of the differentiation. Write to a copy"):
        derivative(mode, lambda x: x[1:].__setitem__(0, 0))
    with pytest.raises(RuntimeError, match=r"\+= should have changed its memory"):
        derivative(mode, lambda x: shifted(x) + x)


def test_an_element_of_a_variable_can_be_updated_under_a_tape():
    w = dl.Variable([1.0, 2.0])
    with dl.GradientTape() as tape:
        w[0] += 2
        y = w * w
    assert tape.gradient(y, w).tolist() == [6, 4]


ALIASES = {
    "stop_gradient": lambda y: dl.stop_gradient(y)[1:].__setitem__(0, 0),
    "a followed value into stop_gradient": lambda y: dl.stop_gradient(y).__setitem__(0, y[1]),
    "variable": lambda y: dl.Variable(y).assign(0),
    "copy_into": lambda y: dl.copy_into(dl.stop_gradient(y), np.zeros(3)),
}


@both_modes
@pytest.mark.parametrize("name", ALIASES)
@pytest.mark.parametrize("assigned_before", [False, True])
def test_a_write_through_an_alias_that_is_not_followed_is_an_error(mode, name, assigned_before):
    def f(x):
        y = x + 1
        if assigned_before:
            y[0] = x[1]
        ALIASES[name](y)
        return y[1:]

    with pytest.raises(RuntimeError, match="dl.stop_gradient"):
        derivative(mode, f)


@both_modes
def test_a_write_between_two_blocks_of_a_recorder_is_not_followed(mode):
    x = dl.Variable(X.copy())
    recorder = dl.GradientTape() if mode == "reverse" else dl.ForwardAccumulator(x, xp.ones(3))
    with recorder:
        written, kept = x * 2, x * 3
        kept[0] = x[1]
    written[0] = 0
    x.assign_add(1)
    with recorder:
        with pytest.raises(RuntimeError, match="outside its block"):
            xp.sum(written)
        y = xp.sum(kept + x)
    found = recorder.gradient(y, x) if mode == "reverse" else recorder.jvp(y)
    assert xp.sum(found).item() == 10


@both_modes
def test_a_view_of_another_dtype_is_not_followed(mode):
    def f(x):
        z = x * 1j
        part = xp.imag(z)
        z[0] = x[1]
        return part

    with pytest.raises(RuntimeError, match="a view of another dtype"):
        derivative(mode, f)


@both_modes
def test_stop_gradient_stays_constant_and_a_custom_gradient_keeps_its_rule(mode):
    @dl.custom_gradient
    def reversed_slope(x):
        y = xp.zeros(3)
        y[:] = x
        return y, lambda g: -g

    def f(x):
        y = x + 0
        constant = dl.stop_gradient(y)[:2]
        y[0] = 5 * x[0]
        return xp.sum(y) + xp.sum(constant) + xp.sum(reversed_slope(x * 1))

    assert derivative(mode, f) == [4, 0, 0]


def test_a_buffer_that_holds_a_recorded_value_is_not_exported():
    with dl.GradientTape():
        buffer = xp.zeros((2, 2))
        buffer[0][1] = dl.Variable(1.0) * 2
        with pytest.raises(BufferError, match="gradient would be cut"):
            np.asarray(buffer)


def test_the_gradient_by_an_intermediate_that_was_written_to():
    w = dl.Variable([1.0, 2.0])
    with dl.GradientTape(persistent=True) as tape:
        y, partly = w * 2, w * 2
        y += 1
        partly[0] = 0
        z = y[0] * y + partly
    assert tape.gradient(z, y).tolist() == [11, 3]
    with pytest.raises(RuntimeError, match="parts of it were assigned to"):
        tape.gradient(z, partly)


def test_forward_mode_lets_go_of_the_temporaries_that_were_written_to():
    def f(x):
        for _ in range(100):
            x = x + 1
            x += 1
            peak.append(dl.memory_stats().live_tensors)
        return x

    peak = []
    assert xp.all(dl.jvp(f, (np.zeros(50_000),), (np.ones(50_000),))[1] == 1)
    assert max(peak) - peak[0] < 30


@both_modes
def test_a_write_through_windows_that_overlap_is_an_error(mode):
    def f(x):
        windows = dl.asarray(torch.zeros(4, dtype=torch.float64).unfold(0, 3, 1))
        windows[...] = xp.stack([x, 3 * x])
        return windows

    with pytest.raises(RuntimeError, match="elements of the target overlap"):
        derivative(mode, f)


@pytest.mark.parametrize("transform", [dl.grad, dl.trace])
def test_a_function_that_a_backward_pass_runs_is_checked_too(transform):
    def outdated(x):
        y = same = xp.exp(x)
        y += 1
        return xp.sum(same * y)

    f = dl.custom_gradient(lambda x: (x, lambda g: g * transform(outdated)(x)))
    with pytest.raises(dl.BridgeError, match=r"\+= should have changed its memory"):
        derivative("reverse", f)


@pytest.mark.parametrize("used", ["broadcast", "base"])
def test_an_update_of_a_view_of_a_broadcast_is_not_lost(used):
    def f(x):
        base = x * 1
        broadcast = xp.broadcast_to(base, (2, 3))
        row = broadcast[0]
        row *= 3
        return xp.sum({"broadcast": broadcast, "base": base}[used])

    with pytest.raises(RuntimeError, match="should have changed its memory"):
        dl.grad(f)(X)


def test_indexing_by_arrays_sees_old_and_new_elements():
    def f(x, index=dl.asarray):
        y = x * x
        view = y[1:]
        y[index([2])] = y[index([0, 2])][0] * x[1]
        y[index([True, False, False])] = view[index([1])] ** 2
        return y[index([[0, 1], [2, 2]])] * view[index([0, 1])]

    expected = torch.autograd.functional.jacobian(lambda x: f(x, torch.tensor), torch.tensor(X))
    np.testing.assert_allclose(dl.grad(lambda x: xp.sum(f(x)))(X), expected.sum((0, 1)))
    np.testing.assert_allclose(dl.jvp(f, (X,), (X,))[1], expected.numpy() @ X)
