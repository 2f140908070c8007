"""The walk over containers, when the stack or the memory runs short."""

import pytest

from tests.support import run_python


@pytest.mark.parametrize("depth", [399, 400, 401])
def test_deep_containers_on_a_small_stack(depth):
    printed = run_python(f"""
        import collections, dataclasses, threading
        from dlbridge.tree import map_leaves

        @dataclasses.dataclass
        class Box:
            x: object

        kinds = [
            (lambda x: [x], lambda c: c[0]),
            (lambda x: dict(x=x), lambda c: c["x"]),
            (lambda x: collections.OrderedDict(x=x), lambda c: c["x"]),
            (Box, lambda c: c.x),
        ]
        walks = [
            lambda tree: dl.to(tree, "numpy", dtype="f4"),
            lambda tree: map_leaves(lambda leaf, path: leaf.astype("f4"), tree),
        ]

        def outcome(walk, wrap, unwrap):
            tree = np.ones(3)
            for _ in range({depth}):
                tree = wrap(tree)
            try:
                tree = walk(tree)
            except dl.BridgeError as error:
                return str(error).partition(",")[0]
            for _ in range({depth}):
                tree = unwrap(tree)
            return str(tree.dtype)

        threading.stack_size(256 * 1024)
        thread = threading.Thread(
            target=lambda: print(*{{outcome(walk, *kind) for walk in walks for kind in kinds}})
        )
        thread.start()
        thread.join()
    """)
    assert printed == ("float32" if depth <= 400 else "the container is nested too deeply")


def test_each_allocation_of_a_walk_may_fail():
    pytest.importorskip("_testcapi")
    printed = run_python("""
        import collections
        from tests.capsule.test_stress import fail_each_allocation
        a = np.arange(6.0)
        tree = {"a": [a, (a[1:], {"b": a[2:]})], "c": [[a[n:]] for n in range(6)]}
        tree["d"] = collections.OrderedDict(x=a[3:], y=[a[4:]])
        tree["d"]._metadata = {}
        print(fail_each_allocation(lambda: dl.to(tree, "dlbridge"), a) > 20)
    """)
    assert printed == "True"
