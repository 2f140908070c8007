import collections
import dataclasses
import types

import numpy as np
import pytest

import dlbridge as dl

torch = pytest.importorskip("torch")

Pair = collections.namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    pixels: object
    note: str = "kept"
    derived: object = dataclasses.field(init=False, default=None)

    def __post_init__(self):
        assert isinstance(self.pixels, np.ndarray)


def test_structure_and_other_leaves_are_kept(no_leaks):
    a, marker = np.arange(3), object()
    others = [b"raw", "text", 1, 2.5, None, marker, np.str_("s"), Batch, {1, 2}]
    tree = {"pair": Pair(a, 1), "batch": Batch(a + 1), "nested": [(a + 2,), others]}
    result = dl.to(tree, "torch")
    assert type(result["pair"]) is Pair and result["pair"].x.data_ptr() == a.ctypes.data
    assert result["batch"].pixels.tolist() == [1, 2, 3] and result["batch"].note == "kept"
    assert type(result["nested"][0]) is tuple and torch.is_tensor(result["nested"][0][0])
    assert all(new is old for new, old in zip(result["nested"][1], others, strict=True))
    assert tree["pair"].x is a and isinstance(tree["batch"].pixels, np.ndarray)


@pytest.mark.parametrize(
    ("kind", "result_kind"),
    [
        (collections.OrderedDict, collections.OrderedDict),
        (lambda d: collections.defaultdict(list, d), collections.defaultdict),
        (collections.UserDict, collections.UserDict),
        (types.MappingProxyType, dict),
    ],
)
def test_mappings(kind, result_kind):
    original = kind({"b": np.ones(1), "a": 2})
    result = dl.to(original, "torch")
    assert type(result) is result_kind and list(result) == ["b", "a"]
    assert torch.is_tensor(result["b"]) and isinstance(original["b"], np.ndarray)


def test_a_structseq_keeps_its_type():
    result = dl.to(torch.ones(2, 2).max(0), "numpy")
    assert isinstance(result.indices, np.ndarray)


def test_an_array_that_occurs_twice_is_converted_once():
    flipped = np.arange(4)[::-1]
    with dl.audit() as log:
        result = dl.to([flipped, {"again": flipped}], "torch")
    assert result[0] is result[1]["again"] and len(log.copies) == 1


def test_a_state_dicts_tied_weights_stay_tied_through_a_copy():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    result = dl.to(model.state_dict(), "numpy", copy=True)
    assert result["0.weight"] is result["1.weight"]
    assert not np.shares_memory(result["0.bias"], result["1.bias"])
    assert result._metadata == model.state_dict()._metadata


def test_the_plan_covers_every_array():
    plan = dl.explain({"a": np.ones(2), "b": [np.ones(3)[::-1]], "c": np.ones(4, ">f4")}, "torch")
    assert (plan.shares, plan.reasons, plan.nbytes) == (
        False,
        ("negative_stride", "byte_order"),
        40,
    )
    assert "['a'] float64[2] to torch: shared" in str(plan)
    assert "['b'][0] float64[3] to torch: one copy of 24 bytes" in str(plan)


def test_a_container_that_holds_itself(no_leaks):
    loop = {"a": np.ones(1), "inner": []}
    loop["inner"].append(loop)
    with pytest.raises(ValueError, match=r"holds itself, at \['inner'\]\[0\]"):
        dl.to(loop, "torch")


def test_depth_beyond_the_recursion_limit():
    tree = np.ones(1)
    for _ in range(5000):
        tree = [tree]
    with pytest.raises(dl.BridgeError, match="nested too deeply"):
        dl.to(tree, "torch")


def test_a_shared_branch_is_walked_once():
    tree = np.ones(1)
    for _ in range(100):
        tree = [tree, tree]
    result = dl.to(tree, "torch")
    assert result[0] is result[1]


def test_tuples_with_constructors_of_their_own():
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    pair = Pair(torch.ones(2), 3)
    pair.unit = "m"
    ours, largest, size = dl.to([pair, torch.ones(2, 2).max(0), torch.Size([4])], "numpy")
    assert (type(ours), type(ours[0]), ours[1], ours.unit) == (Pair, np.ndarray, 3, "m")
    assert isinstance(largest.values, np.ndarray) and isinstance(size, torch.Size)
