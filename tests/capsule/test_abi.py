"""Our DLPack header against the official one."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

import dlbridge as dl
from tests.support.producers import Producer

OURS = Path(dl.get_include(), "dlbridge_dlpack.h")
FIELDS = {
    "DLPackVersion": "major minor",
    "DLDevice": "device_type device_id",
    "DLDataType": "code bits lanes",
    "DLTensor": "data device ndim dtype shape strides byte_offset",
    "DLManagedTensor": "dl_tensor manager_ctx deleter",
    "DLManagedTensorVersioned": "version manager_ctx deleter flags dl_tensor",
    "DLPackExchangeAPIHeader": "version prev_api",
    "DLPackExchangeAPI": "header managed_tensor_allocator managed_tensor_from_py_object_no_sync "
    "managed_tensor_to_py_object_no_sync dltensor_from_py_object_no_sync current_work_stream",
}


@pytest.fixture(scope="module")
def official():
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None:
        pytest.skip("the official dlpack.h comes with apache-tvm-ffi")
    return Path(spec.origin).parent / "include" / "dlpack" / "dlpack.h"


def evaluate(header, expressions, folder):
    lines = "".join(f'printf("%lld\\n", (long long)({e}));' for e in expressions)
    source = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\nint main(){{{lines}}}'
    subprocess.run(["cc", "-xc", "-", "-o", folder / "probe"], input=source.encode(), check=True)
    printed = subprocess.check_output([folder / "probe"], text=True)
    return dict(zip(expressions, printed.split(), strict=True))


def test_sizes_offsets_and_codes(official, tmp_path):
    expressions = re.findall(r"\b(kDL\w+|DLPACK_FLAG\w+|DLPACK_MAJOR_VERSION)\b", OURS.read_text())
    expressions += [f"kDL{name}" for name in dl._capsule.DTYPE_CODES]
    assert len(expressions) > 25
    for struct, fields in FIELDS.items():
        expressions.append(f"sizeof({struct})")
        for field in fields.split():
            expressions += [f"offsetof({struct}, {field})", f"sizeof((({struct} *)0)->{field})"]
    assert evaluate(OURS, expressions, tmp_path) == evaluate(official, expressions, tmp_path)


def test_every_official_code_has_its_name(official):
    devices, dtypes = re.findall(r"enum[^{]*\{(.*?)\} DLD", official.read_text(), re.DOTALL)
    for name, code in re.findall(r"kDL(\w+) = (\d+)", devices):
        device = dl.from_pointer(0, 0, "int8", device=(int(code), 0)).device
        assert device.type.replace("_", "") == name.lower()
    for name, code in re.findall(r"kDL(\w+) = (\d+)", dtypes):
        bits = int(name[5]) if "_" in name else 8
        dtype = dl.from_dlpack(Producer(dtype=(int(code), bits, 1))).dtype
        assert dtype.name.startswith(name.lower().removeprefix("opaque"))
