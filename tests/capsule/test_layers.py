"""The C core's files depend on each other in one direction."""

import graphlib
import re

from tests.support import ROOT

CAPSULE = ROOT / "capsule"
LAYERS = ["core", "copy", "cuda", "protocols", "crossing", "eager", "api"]


def includes():
    """For each header, with the source file of its name, the others that they include."""
    graph = {}
    for path in CAPSULE.glob("*/*.[ch]"):
        name = f"{path.parent.name}/{path.stem}"
        included = re.findall(r'#include "(\w+/\w+)\.h"', path.read_text())
        graph.setdefault(name, set()).update(set(included) - {name})
    return graph


def test_a_layer_includes_only_itself_and_those_below():
    def height(name):
        return LAYERS.index(name.partition("/")[0])

    graph = includes()
    assert {height(name) for name in graph} == set(range(len(LAYERS)))
    assert not [(a, b) for a in graph for b in graph[a] if height(b) > height(a)]


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(includes()).static_order())
    assert order.index("core/manager") < order.index("cuda/order")
