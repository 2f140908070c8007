"""Work and memory grow in proportion to the program. Both are counted, not timed."""

import itertools
import sys
from functools import partial

import numpy as np
import pytest

import dlbridge as dl
import dlbridge.ops as xp
from dlbridge.eager import dispatch, writes
from dlbridge.eager.memory import MemoryMap, place_of
from tests.eager.gates import no_collections
from tests.support import peak_memory


def logging_into_a_buffer(n):
    def f(x):
        history = xp.zeros(n)
        for i in range(n):
            x = xp.sin(x)
            history[i] = float(i)
        return x

    dl.grad(f)(1.0)


def recurrence(x):
    h = xp.zeros((2, x.size + 1))
    for i in range(x.size):
        h[:, i + 1] += xp.sin(h[:, i]) * x[i]
    return xp.sum(h)


def live_pullbacks(n):
    w, kept = dl.Variable([1.0]), []
    for _ in range(n):
        kept.append(dl.vjp(xp.sin, 1.0)[1])
        w.assign_add(1.0)
    for pull_back in kept:
        pull_back(1.0)


def traced_variables(n):
    ws = [dl.Variable([1.0]) for _ in range(n)]

    def step(rate):
        with dl.GradientTape() as tape:
            loss = sum(w * w for w in ws)
        for w, g in zip(ws, tape.gradient(loss, ws), strict=True):
            w.assign_sub(rate * g)

    dl.trace(step)(np.array(0.1))


PROGRAMS = {
    "constant writes": logging_into_a_buffer,
    "followed writes, reverse": lambda n: dl.grad(recurrence)(np.ones(n)),
    "followed writes, forward": lambda n: dl.jvp(recurrence, (np.ones(n),), (np.ones(n),)),
    "live pullbacks": live_pullbacks,
    "traced variables": traced_variables,
}


@no_collections()
@pytest.mark.parametrize("name", PROGRAMS)
def test_five_times_the_work_costs_five_times_as_much(name, monkeypatch):
    def cost(n):
        lines, computed, run = itertools.count(), [1], dispatch.run_on_host

        def weighed(*call):
            result = run(*call)
            is_new = isinstance(result, dl.Tensor) and result.size > 2
            computed[0] += result.size if is_new else 1
            return result

        def trace(*_):
            next(lines)
            return trace

        previous = sys.gettrace()
        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "run_on_host", weighed)
            sys.settrace(trace)
            try:
                PROGRAMS[name](n)
                return next(lines), computed[0]
            finally:
                sys.settrace(previous)

    PROGRAMS[name](2)  # fills the caches
    assert all(b / a < 6 for a, b in zip(cost(25), cost(125), strict=True))
    little, much = (peak_memory(partial(PROGRAMS[name], n)) for n in (25, 125))
    assert much < 8 * little + 300_000  # the history of writes grows in steps


def test_the_history_forgets_writes_that_are_older_than_every_tape(monkeypatch):
    monkeypatch.setattr(writes, "history", writes._History())
    x = xp.zeros(5000)
    for i in range(x.size):
        writes.history.readers = {writes.tick(): None}
        x[i] = 1
    assert len(writes.history) < 1100


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_exactly_the_views_that_overlap(seed):
    random, a = np.random.default_rng(seed), np.zeros((6, 5, 7))

    def draw():
        ends = [sorted(random.choice(n + 1, 2, replace=False)) for n in a.shape]
        view = a[tuple(slice(i, j, random.integers(1, 4)) for i, j in ends)]
        return (view[::-1] if random.random() < 0.3 else view).view(random.choice(["f8", "i8"]))

    whole, index = dl.asarray(a), MemoryMap()
    views = [draw() for _ in range(60)]
    for view in views:
        place = place_of(dl.asarray(view))
        index.put(place._replace(block=place_of(whole).block) if seed % 2 else place, view)
    for view in views:
        expected = {id(other) for other in index.values() if np.shares_memory(view, other)}
        assert set(map(id, index.overlapping(place_of(dl.asarray(view))))) == expected


def test_indexed_updates_take_memory_for_their_rows():
    def f(x):
        y = x * 1
        for i in range(x.shape[0]):
            index = dl.asarray([i])
            y[index] = y[index] * 2
        return xp.sum(y)

    x = np.ones((100, 1024))
    assert xp.all(dl.grad(f)(x) == 2)
    assert peak_memory(lambda: dl.grad(f)(x)) < 20 * x.nbytes
