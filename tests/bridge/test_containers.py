import collections
import dataclasses
import enum
import os
import sys
import types
import weakref

import numpy as np
import pytest
from sortedcontainers import SortedDict, SortedKeyList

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


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Settings(dict):
    def __init__(self, name, **items):
        super().__init__(**items)
        self.name, self.x, self.weights = name, self["x"], [self["x"] + 1]

    def __setitem__(self, key, value):
        raise TypeError("immutable")


@dataclasses.dataclass(frozen=True)
class SelfCopying:
    x: object

    def __copy__(self):
        return self


class Registered:
    def __init__(self, x):
        self.x = x


torch.utils._pytree.register_pytree_node(
    Registered, lambda node: ([node.x], None), lambda children, _: Registered(*children)
)


class ShowsItems(dict):
    """As Munch does it."""

    __dict__ = property(lambda self: dict(self))

    def __init__(self, default, **items):
        super().__init__(**items)
        self.default = default

    def __getattr__(self, name):
        if name.startswith("_") or name == "shape":
            raise AttributeError(name)
        return self.get(name, object.__getattribute__(self, "default"))


class Result(collections.namedtuple("Result", "statistic")):
    """As SciPy's results do it."""

    extra = property(lambda self: vars(self)["extra"])


def result_with(extra):
    result = Result(None)
    vars(result)["extra"] = extra
    return result


def with_attribute(value):
    container = type("Sample", (dict,), {})()
    container.extra = value
    return container


CONTAINERS = {
    "a dict that hides its __dict__": (lambda x: ShowsItems(None, x=x), lambda c: c.x),
    "an attribute behind a property": (result_with, lambda c: c.extra),
    "a SortedDict": (lambda x: SortedDict(x=x, a=None), lambda c: c.peekitem()[1]),
    "a deep attribute": (
        lambda x: with_attribute({"a": [SelfCopying(x)]}),
        lambda c: c.extra["a"][0].x,
    ),
    "a dict that is its own __dict__": (lambda x: AttributeDict(x=x), lambda c: c.x),
    "an immutable dict": (lambda x: Settings("run", x=x), lambda c: c["x"]),
    "an attribute that repeats an item": (lambda x: Settings("run", x=x), lambda c: c.x),
    "a dataclass that is its own copy": (SelfCopying, lambda c: c.x),
    "a defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda c: c["x"]),
    "a deque": (lambda x: collections.deque([x], 3), lambda c: c[0]),
    "a UserList": (lambda x: collections.UserList([x]), lambda c: c[0]),
    "a ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), lambda c: c["x"]),
    "a list subclass": (lambda x: type("Rows", (list,), {})([x]), lambda c: c[0]),
    "a pytree of PyTorch's": (Registered, lambda c: c.x),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_walk_finds_the_array_keeps_the_type_and_leaves_the_source_alone(name):
    make, get = CONTAINERS[name]
    x = torch.full((2,), 3.0, requires_grad=True)
    plain = make(x.detach())
    converted = dl.to(plain, "numpy", copy=True)
    assert type(converted) is type(plain) and isinstance(get(converted), np.ndarray)
    assert torch.is_tensor(get(plain))

    dl.wrap(lambda container: get(container) ** 2, "dlbridge")(make(x)).sum().backward()
    assert x.grad.tolist() == [6, 6]
    gradient = dl.grad(lambda container: dl.ops.sum(get(container) ** 2))(dl.to(plain, "dlbridge"))
    assert get(gradient).tolist() == [6, 6]


def test_attributes_are_kept_and_their_arrays_converted():
    source = Settings("run", x=np.ones(2))
    source.parent = source
    result = dl.to(source, "torch")
    assert result.name == "run" and result.x is result["x"] and result.parent is result
    assert torch.is_tensor(result.weights[0])
    assert dl.to(collections.deque([np.ones(1)], 3), "torch").maxlen == 3
    assert dl.to(collections.defaultdict(list, x=np.ones(1)), "torch")["new"] == []


def test_a_reordered_dict_keeps_each_value_with_its_key():
    source = collections.OrderedDict(a=np.zeros(1), b=np.ones(1))
    source.note = None
    source.move_to_end("a")
    assert [(k, v.item()) for k, v in dl.to(source, "torch").items()] == [("b", 1), ("a", 0)]


def test_a_container_that_changes_during_the_walk():
    class Meddler:
        def __array__(self, dtype=None, copy=None):
            tree["items"].clear()
            return np.ones(1)

    tree = {"items": [Meddler(), np.ones(2), np.ones(3)]}
    assert [len(x) for x in dl.to(tree, "torch")["items"]] == [1, 2, 3]


def test_an_object_with_only_an_array_method_crosses_if_that_gives_numbers():
    def offering(values):
        return type("Offer", (), {"__array__": lambda self, *_, **__: np.asarray(values)})()

    a, words = np.ones(2), offering(["a"])
    lent, made, passed = dl.to([offering(a), offering([1, 2]), words], "torch")
    assert lent.data_ptr() == a.ctypes.data and made.tolist() == [1, 2] and passed is words
    assert dl.explain(offering([1, 2]), "torch").reasons == ("source_copies",)


@pytest.mark.parametrize("protocol", ["__array__", "__dlpack__", "__array_interface__"])
def test_a_masked_array_of_any_library_is_refused(protocol):
    a = np.ones(2)
    members = {protocol: getattr(a, protocol), "shape": a.shape, "dtype": a.dtype}
    masked = type("Masked", (), {**members, "mask": property(lambda self: a > 0)})()
    with pytest.raises(dl.BridgeError, match="mask would be lost"):
        dl.to([masked], "torch")


def test_a_dict_that_hides_its_attributes_gets_no_stale_ones():
    result = dl.to(ShowsItems("none", x=np.ones(1)), "torch")
    result["x"] = 5
    assert (result.x, result.missing) == (5, "none")


def test_a_sorted_dict_keeps_its_order_and_is_independent():
    source = SortedDict(lambda key: -key, {1: np.ones(1), 3: np.ones(3)})
    result = dl.to(source, "torch")
    result[2] = None
    assert list(result) == [3, 2, 1] and list(source) == [3, 1] and len(result[3]) == 3


def test_a_copy_that_is_tied_to_its_source_is_not_written_to():
    class Mirrored(dict):
        def __setitem__(self, key, value):
            self.write(key, value)

        def __copy__(self):
            other = Mirrored(self)
            other.write = self.write
            return other

    source, mirror = Mirrored(x=np.ones(1)), {}
    source.write = mirror.__setitem__
    assert torch.is_tensor(dl.to(source, "torch")["x"]) and not mirror


def test_links_among_attributes_are_no_cycle():
    first, second = with_attribute(None), with_attribute(None)
    first["x"], second["x"] = np.ones(1), np.ones(2)
    first.extra, second.extra = [second], [first]
    assert [len(each["x"]) for each in dl.to([first, second], "torch")] == [1, 2]


def test_a_sequence_of_records_is_searched():
    rows = SortedKeyList([SelfCopying(np.ones(1))], key=id)
    assert torch.is_tensor(dl.to(rows, "torch")[0].x)


class Fields(collections.abc.MutableMapping):
    """A key may occur twice, as in the headers of HTTP or FITS."""

    __setitem__ = __delitem__ = None

    def __init__(self, *pairs):
        self.pairs = pairs

    def __getitem__(self, key):
        return dict(self.pairs)[key]

    def __iter__(self):
        return (key for key, _ in self.pairs)

    def __len__(self):
        return len(self.pairs)


def test_what_has_no_array_and_is_more_than_its_items_passes_whole():
    size = enum.Enum("Size", {"small": (1, 2)}, type=tuple).small
    header = type("Header", (Fields,), {"__copy__": None})(("a", 1))
    values = [os.stat("."), sys.version_info, size, header, Fields(("a", 1), ("a", 2))]
    result, _ = dl.to([values, np.ones(1)], "torch")
    assert all(new is old for new, old in zip(result, values, strict=True))


def test_no_array_is_lost_to_a_repeated_key():
    with pytest.raises(dl.BridgeError, match="a key occurs twice"):
        dl.to(Fields(("a", np.ones(1)), ("a", np.ones(2))), "torch")


def test_a_proxy_stands_for_its_object():
    masked, negated = np.ma.array([1, 2], mask=[0, 1]), torch.tensor([1j]).conj().imag
    container = AttributeDict(x=negated)
    assert dl.to(weakref.proxy(container), "numpy")["x"].tolist() == [-1]
    assert dl.to(weakref.proxy(negated), "numpy").tolist() == [-1]
    with pytest.raises(dl.BridgeError, match="mask would be lost"):
        dl.to(weakref.proxy(masked), "torch")


def test_a_mask_counts_only_on_an_array_and_only_if_it_is_on():
    a = np.ones(2)
    times = type("Times", (), {"mask": a > 0, "shape": a.shape})()
    members = {"__array__": a.__array__, "shape": a.shape, "dtype": a.dtype, "mask": False}
    passed, read = dl.to([times, type("Variable", (), members)()], "torch")
    assert passed is times and read.tolist() == [1, 1]


def test_what_only_looks_like_a_mapping_is_told_the_way_out():
    members = {"keys": lambda self: ["x"], "__getitem__": lambda self, key: np.ones(1)}
    graph = type("Graph", (), members)()
    with pytest.raises(dl.BridgeError, match=r"Pass dict\(x\)"):
        dl.to(graph, "torch")
    assert torch.is_tensor(dl.to(dict(graph), "torch")["x"])


def test_objects_that_are_read_into_one_buffer_are_not_taken_for_one_view():
    buffer = np.zeros(2)

    class Frame:
        def __init__(self, value):
            self.value = value

        def __array__(self, dtype=None, copy=None):
            buffer[:] = self.value
            return buffer

    frames = dl.to([Frame(1), Frame(2)], "torch", copy=True)
    assert [frame.tolist() for frame in frames] == [[1, 1], [2, 2]]


def test_a_sparse_array_that_is_a_dict_is_never_walked():
    import scipy.sparse

    with pytest.raises(dl.BridgeError, match=r"at \['a'\]: cannot take a sparse array"):
        dl.share({"a": scipy.sparse.eye_array(3).todok()})
