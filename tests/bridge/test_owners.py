"""No call on a NumPy array's owner frees memory under a consumer."""

import pytest

from tests.support import run_python

pytest.importorskip("torch")


def test_a_forced_resize_and_a_closed_mapping_raise_until_the_consumer_has_gone(tmp_path):
    printed = run_python(f"""
        import mmap, pytest, types
        from multiprocessing.shared_memory import SharedMemory

        def owned():
            a = np.zeros(1000)
            return a[::2], lambda: a.resize(10**7, refcheck=False)

        def mapped():
            mapping = mmap.mmap(-1, 8000)
            return np.ndarray(1000, "f8", mapping), mapping.close

        def strided():
            a, close = mapped()
            return np.lib.stride_tricks.as_strided(a, (500,), (16,)), close

        def memmap():
            a = np.memmap({str(tmp_path / "file")!r}, "f8", "w+", shape=1000)
            return a[1:], a._mmap.close

        def shared():
            memory = SharedMemory(create=True, size=8000)
            memory.unlink()
            return np.ndarray(1000, "f8", memory.buf), memory.close

        class Lender:
            def __init__(self, a):
                self.shape, self.dtype, self.a = a.shape, a.dtype, a

            def __array__(self, dtype=None, copy=None):
                return self.a

        for make in (owned, mapped, strided, memmap, shared):
            for target, wrap in (("torch", np.asarray), ("dlbridge", list), ("torch", Lender)):
                a, free = make()
                a[:] = 7
                dl.explain(a, target), dl.to(a, target, copy=True)
                result = dl.to([a] if wrap is list else wrap(a), target)
                with pytest.raises((ValueError, BufferError)):
                    free()
                assert (np.asarray(result) == 7).all()
                del result
                free()
            print(make.__name__)
    """)
    assert printed.split() == ["owned", "mapped", "strided", "memmap", "shared"]


def test_pytorch_is_not_given_a_negative_stride():
    printed = run_python("""
        import pytest, torch
        a = np.arange(4.0)[::-1]
        t = dl.asarray(a)
        shared = lambda t: torch.from_dlpack(t, copy=False)
        for call in (torch.from_dlpack, shared, torch.as_tensor):
            with pytest.raises(BufferError, match="negative stride"):
                call(t)
        assert np.shares_memory(np.from_dlpack(t), a)
        print(torch.from_dlpack(t, copy=True).tolist(), torch.from_dlpack(t[:1]).tolist())
    """)
    assert printed == "[3.0, 2.0, 1.0, 0.0] [3.0]"
