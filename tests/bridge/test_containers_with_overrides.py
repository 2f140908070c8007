"""Containers whose classes change what is usual for their kind."""

import collections
import itertools
import math

import numpy as np
import pytest

import dlbridge as dl
from dlbridge import tree


def numbers(items):
    return [np.asarray(item).tolist() for item in items]


def through_trees(nested):
    leaves, structure = tree.split(nested)
    return tree.unflatten(structure, [dl.asarray(leaf) for leaf in leaves])


WALKS = {"to": lambda nested: dl.to(nested, "dlbridge"), "trees": through_trees}
Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("base", [list, tuple, collections.deque, Pair])
@pytest.mark.parametrize("show", [reversed, lambda items: (item * 2 for item in items)])
def test_an_iterator_of_the_class_is_not_applied_twice(walk, base, show):
    class Shown(base):
        __slots__ = ()

        def __iter__(self):
            return show(list(base.__iter__(self)))

    items = [np.ones(1), np.full(1, 3.0)]
    source = Shown(*items) if base is Pair else Shown(items)
    result = WALKS[walk](source)
    assert type(result) is Shown and isinstance(result[0], dl.Tensor)
    assert numbers(result) == numbers(source)
    assert numbers([result[0], result[1]]) == [[1], [3]]


def test_the_search_of_attributes_does_not_call_an_iterator_of_the_class():
    class Endless(list):
        def __iter__(self):
            yield from itertools.islice(itertools.cycle(super().__iter__()), 100)
            raise AssertionError("this would never end")

    source = type("Sample", (dict,), {})(x=np.ones(1))
    source.batches = Endless([np.ones(2)])
    assert isinstance(dl.to(source, "dlbridge").batches[0], dl.Tensor)


def test_a_list_that_stores_its_items_elsewhere():
    class Forwarding(list):
        def __init__(self, items):
            self.items = items

        def __len__(self):
            return len(self.items)

        def __iter__(self):
            return iter(self.items)

    class Generating(Forwarding):
        def __iter__(self):
            return map(np.ones, self.items)

    kept, made = dl.to([Forwarding([np.ones(2)]), Generating([2])], "dlbridge")
    assert type(kept) is Forwarding and type(made) is list
    assert [type(item) for item in (*kept, *made)] == [dl.Tensor] * 2


@pytest.mark.parametrize("function", [math.tanh, str.maketrans, dict.fromkeys])
def test_a_function_among_the_attributes_ties_a_dict_to_nothing(function):
    source = type("Sample", (dict,), {})(x=np.ones(1))
    source.mask, source.function = np.ones(2), function
    result = dl.to(source, "dlbridge")
    assert type(result) is type(source) and result.function is function
    assert isinstance(result.mask, dl.Tensor)
