"""Ctrl-C and fork, at every point where they can strike."""

from tests.support import run_python

INTERRUPTING = '''
    import faulthandler, itertools, sys
    import dlbridge.ops as xp
    faulthandler.dump_traceback_later(100, exit=True)
    sys.unraisablehook = lambda _: None  # an interrupt inside a weak reference's callback

    def interrupt_everywhere(body):
        """Raises at each function's entry and after each call in turn, as a signal handler can."""
        for point in itertools.count():
            events = itertools.count()

            def strike(frame, event, function):
                is_lock = getattr(function, "__name__", "") == "__enter__"
                if event in ("call", "c_return") and not is_lock and next(events) == point:
                    raise KeyboardInterrupt

            try:
                sys.setprofile(strike)
                body()
                sys.setprofile(None)
            except KeyboardInterrupt:
                pass
            is_past_the_end = next(events) <= point
            body()
            if is_past_the_end:
                return point
'''


def test_an_interrupt_anywhere_leaves_the_queue_and_the_parallel_device_working():
    code = """
    def queued():
        x = xp.ones(300) + 1
        x[0] = 2
        assert float(xp.sum(x)) == 600

    def in_a_new_block():
        import contextvars

        def block():
            with dl.Context(asynchronous=True, in_flight=1):
                queued()

        contextvars.copy_context().run(block)

    def in_parallel():
        assert device.sum(x + 1).item() == 4

    device = dl.ParallelDevice(["cpu:0", "cpu:1"])
    x = xp.ones(1).to_device(device)
    in_a_new_block()
    with dl.Context(asynchronous=True, in_flight=1):
        counts = [interrupt_everywhere(queued)]
    print(min(*counts, interrupt_everywhere(in_a_new_block), interrupt_everywhere(in_parallel)))
    """
    assert int(run_python(INTERRUPTING + code)) > 100


def test_a_child_can_work_although_another_thread_held_every_lock_at_the_fork():
    code = """
    import contextlib, os, signal, threading
    import dlbridge.ops as xp
    from dlbridge.eager import locks

    w, device = dl.Variable([1.0]), dl.ParallelDevice(["cpu:0", "cpu:1"])
    traced, tape = dl.trace(lambda x: x * w[:1]), dl.GradientTape(persistent=True)
    holding, stuck = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in list(locks._locks):
                stack.enter_context(lock)
            holding.set()
            threading.Event().wait()

    def kernel(xp, x):
        stuck.set()
        threading.Event().wait()

    context = dl.Context(asynchronous=True, in_flight=1).__enter__()
    pending = dl.register_op("stuck", kernel, rule=lambda x: (x.shape, x.dtype))(np.ones(1))
    threading.Thread(target=hold, daemon=True).start()
    holding.wait(), stuck.wait()
    if os.fork() == 0:
        signal.alarm(60)
        try:
            pending.item()
        except RuntimeError as error:
            print(str(error).splitlines()[0])
        w.assign(2.0)
        with tape:
            y = device.sum(traced(xp.ones(300)).to_device(device))
        dl.register_device("new", dl.LoggingHandler())
        print(tape.gradient(y, w).item(), flush=True)
        os._exit(0)
    os._exit(os.wait()[1] != 0)
    """
    assert run_python(code).splitlines() == ["the process was forked before it ran", "600.0"]
