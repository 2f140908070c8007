"""The headers compile wherever they should, and what an old build relies on stays."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from tests.native.builds import INCLUDES, LIMITED, STRICT, probe
from tests.support import run_python

LANGUAGES = [["cc", "-xc", "-std=c11"], ["c++", "-xc++", "-std=c++11"]]
USE = """
DLManagedTensorVersioned *managed; DLPackExchangeAPI *table; DLDeviceType kind = kDLTrn;
DLPackCurrentWorkStream function; DLDataTypeCode code = kDLFloat8_e5m2;
DLTensor *tensor(dlb_array *array) { return &array->tensor; }
"""
VERSION_1 = """
#include <dlbridge.h>
#define AT(type, field, offset) _Static_assert(offsetof(type, field) == offset, #field);
#define TYPED(field, ...) _Static_assert(_Generic(((dlb_api *)0)->field, __VA_ARGS__: 1), #field);
_Static_assert(sizeof(dlb_array) == 96 && sizeof(dlb_spec) == 16, "sizes");
_Static_assert(DLB_CONTIGUOUS == 1 && DLB_WRITABLE == 2 && DLB_CAST == 4 && DLB_NO_COPY == 8, "");
_Static_assert(DLB_SCALAR == -1, "");
AT(dlb_array, tensor, 0) AT(dlb_array, stream, 48) AT(dlb_array, release_, 56)
AT(dlb_spec, dtype, 0) AT(dlb_spec, device_type, 4) AT(dlb_spec, flags, 8) AT(dlb_spec, ndim, 12)
AT(dlb_api, version, 0) AT(dlb_api, borrow, 8) AT(dlb_api, empty, 16) AT(dlb_api, adopt, 24)
AT(dlb_api, give, 32)
TYPED(borrow, int (*)(PyObject *, const dlb_spec *, dlb_array *))
TYPED(empty, int (*)(const dlb_array *, DLDataType, int32_t, const int64_t *, dlb_array *))
TYPED(adopt, int (*)(const dlb_array *, const DLTensor *, void (*)(void *), void *, uint32_t,
                     dlb_array *))
TYPED(give, PyObject *(*)(dlb_array *))
"""


def compiles(command, source):
    flags = ["-fsyntax-only", "-pedantic", *STRICT, *LIMITED, *INCLUDES]
    done = subprocess.run([*command, *flags, "-"], input=source, text=True, capture_output=True)
    return done.stderr


@pytest.mark.parametrize("command", LANGUAGES, ids=["C", "C++"])
@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@pytest.mark.parametrize(
    ("package", "path"), [("tvm_ffi", "dlpack/dlpack.h"), ("torch", "ATen/dlpack.h")]
)
def test_beside_the_official_header(package, path, order, command):
    official = Path(importlib.util.find_spec(package).origin).parent / "include" / path
    lines = ["#include <dlbridge.h>", f'#include "{official}"'][::order]
    assert compiles(command, "\n".join(["#include <Python.h>", *lines, USE])) == ""


def test_the_typed_array_needs_no_binding_library():
    source = (
        "#include <dlbridge.hpp>\nfloat f(PyObject *x) { return dlb::array<const float, 1>(x)(0); }"
    )
    assert compiles(["c++", "-xc++", "-std=c++17"], source) == ""
    assert "an index is needed" in compiles(
        ["c++", "-xc++", "-std=c++17"], source.replace("1>", "2>")
    )


def test_version_1_of_the_binary_interface_stays():
    assert compiles(LANGUAGES[0], VERSION_1) == ""
    run_python("assert 'dlbridge._capsule.C_API' in repr(dl._capsule.C_API)")


@pytest.mark.parametrize("table", ["del dl._capsule.C_API", "dl._capsule.C_API = older"])
def test_a_dlbridge_that_is_too_old_is_an_import_error(table):
    printed = run_python(f"""
        import ctypes, importlib.util
        from tests.support.producers import new_capsule
        version, name = ctypes.c_uint32(0), b"dlbridge._capsule.C_API"
        older = new_capsule(ctypes.addressof(version), name, None)
        {table}
        try:
            spec = importlib.util.spec_from_file_location("probe", {probe().__file__!r})
            importlib.util.module_from_spec(spec)
        except ImportError as error:
            print(error)
    """)
    assert "needs version 1" in printed and "Upgrade dlbridge" in printed


def test_an_extension_links_against_nothing_of_ours():
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", probe().__file__], text=True)
    assert "PyCapsule_Import" in symbols and "dlb" not in symbols
