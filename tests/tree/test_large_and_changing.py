"""The work of a walk, counted in lines run and keys compared, and containers that change in it."""

import collections
import gc
import sys

import numpy as np
import pytest

import dlbridge as dl
from dlbridge import tree


class Node(dict):
    pass


class Key(str):
    __hash__ = str.__hash__

    def __eq__(self, other):  # each comparison runs a line
        return str.__eq__(self, other)


class Settings:
    pass


def mirrored(n):
    node = Node({Key(i): np.ones(1) for i in range(n)})
    vars(node).update(node)
    return node


def with_attribute(n, value):
    nodes = [Node(x=np.ones(1)) for _ in range(n)]
    for index, node in enumerate(nodes):
        node.extra = value(nodes, index)
    return nodes


def sharing_one(n, make):
    shared = make([[i] for i in range(n)])
    return with_attribute(n, lambda nodes, index: shared)


def settings(values):
    made = Settings()
    made.values = values
    return made


def each_with_the_same_settings(n):
    values = [[i] for i in range(n)]
    return [np.ones(1), *[settings(values) for _ in range(n)]]


SHAPES = {
    "keys that are attributes too": mirrored,
    "links to a parent": lambda n: with_attribute(n, lambda nodes, index: nodes),
    "a ring of siblings": lambda n: with_attribute(n, lambda nodes, index: nodes[index - 1]),
    "one large list in each": lambda n: sharing_one(n, list),
    "one large object in each": lambda n: sharing_one(n, settings),
    "objects around one large list": each_with_the_same_settings,
}
WALKS = {"to": lambda x: dl.to(x, "dlbridge"), "share": dl.share, "split": tree.split}


def run_traced(work, on_line):
    def trace(frame, event, argument):
        on_line()
        return trace

    before = sys.gettrace()
    gc.disable()  # JAX has a callback there
    sys.settrace(trace)
    try:
        return work()
    finally:
        sys.settrace(before)
        gc.enable()


def lines_run(walk, x):
    lines = []
    run_traced(lambda: walk(x), lambda: lines.append(None))
    return len(lines)


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_is_linear(walk, shape):
    _, small, large = (lines_run(WALKS[walk], SHAPES[shape](n)) for n in (2, 50, 400))
    assert large < 9 * small


def test_no_python_runs_for_the_entries_of_a_state_dict():
    state = collections.OrderedDict((f"w{i}", np.ones(1)) for i in range(300))
    state._metadata = {"": {"version": 1}}
    state.move_to_end("w7")
    result = dl.to(state, "dlbridge")
    assert lines_run(WALKS["to"], state) <= lines_run(WALKS["to"], state["w0"])
    assert type(result) is type(state) and list(result) == list(state)
    assert all(result[key].data_ptr == state[key].ctypes.data for key in state)
    assert result._metadata is state._metadata and vars(result) is not vars(state)


def test_an_error_names_the_key_of_an_ordered_dict():
    with pytest.raises(dl.BridgeError, match=r"at \['b'\]: .*datetime"):
        dl.to(collections.OrderedDict(a=np.ones(1), b=np.zeros(1, "M8[s]")), "dlbridge")


class Ordered(collections.OrderedDict):
    pass


def rebuilt(x):
    leaves, structure = tree.split(x)
    return tree.unflatten(structure, leaves)


@pytest.mark.parametrize("walk", [lambda x: dl.to(x, "numpy"), rebuilt], ids=["to", "split"])
@pytest.mark.parametrize(
    "kind", [dict, Node, collections.defaultdict, Ordered, collections.UserDict]
)
def test_keys_keep_their_values_when_a_dict_changes_between_any_two_lines(walk, kind):
    """Which is where another thread can get in."""
    cache = kind()
    cache.update({key: np.full(1, key) for key in range(4)})
    for line in range(lines_run(walk, cache) + 1):
        countdown = iter(range(line, -1, -1))

        def change(countdown=countdown):
            if next(countdown, None) == 0:
                key = max(cache) + 1
                cache[key] = np.full(1, key)
                del cache[min(cache)]

        result = run_traced(lambda: walk(cache), change)
        assert type(result) is kind and len(result) == 4
        assert all(value[0] == key for key, value in result.items())
