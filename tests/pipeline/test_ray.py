"""A real Ray on this machine, kept to the loopback address."""

import sys

import pytest

from tests.support import run_python

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # Despite its name, this holds on Linux too: use loopback, and look for no other address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the pinned Ray needs Python 3.11")
def test_the_object_store_and_a_dataset():
    run_python(
        """
        import tempfile

        import pyarrow as pa
        import ray
        import ray._private.node
        import ray.data.extensions

        # Even with no dashboard and no statistics, that process asks the clouds' metadata servers.
        assert hasattr(ray._private.node.Node, "start_api_server")
        ray._private.node.Node.start_api_server = lambda self, **keywords: None

        with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
            ray.init(
                "local",
                num_cpus=1,
                num_gpus=0,
                object_store_memory=100 * 2**20,
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
            try:
                values = np.arange(2**18, dtype=np.float32).reshape(-1, 4)
                stored = ray.put(dl.asarray(values))
                first, second = ray.get(stored), ray.get(stored)
                assert first.readonly and first.data_ptr == second.data_ptr != values.ctypes.data
                assert first.data_ptr % 64 == 0 and dl.memory_stats().owned_bytes == 0
                assert np.array_equal(dl.to(first, "numpy"), values)

                @ray.remote
                def look(tensor):
                    owned = dl.memory_stats().owned_bytes
                    return tensor.readonly, owned, dl.to(tensor, "numpy")[9, 0]

                assert ray.get(look.remote(stored)) == (True, 0, 36)

                images = values[:50].reshape(50, 2, 2)
                rows = ray.data.extensions.ArrowTensorArray.from_numpy(images)
                table = pa.table({"x": rows, "name": ["a"] * 50})
                dataset = ray.data.from_arrow([table[:30], table[30:]])
                dataset.context.execution_options.preserve_order = True
                found = [b["x"] for b in dl.pipeline.batches(dataset, batch_size=16, columns=["x"])]
                assert [len(x) for x in found] == [16, 16, 16, 2]
                assert np.array_equal(np.concatenate(found), images)
            finally:
                ray.shutdown()
        """,
        env=QUIET,
        timeout=400,
    )
