"""NumPy and CuPy, which have no autodiff: the user's `vjp=` is their one derivative."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from dlbridge import dtypes
from dlbridge import tree as trees
from dlbridge._capsule import to_alias as to
from dlbridge.devices import Device
from dlbridge.gradients import scene
from dlbridge.gradients.arrays import array_framework, composite_framework
from dlbridge.gradients.backend import Arrays, Callee, Pullback, Recorded
from dlbridge.gradients.call import Call, RunInfo
from dlbridge.gradients.errors import OutputError
from dlbridge.gradients.program import Batched, Derivative, Jvp, Places, Program, Vjp, pick, place
from dlbridge.gradients.results import is_held, note_copy, unaliased
from dlbridge.gradients.specs import Form, spec_of
from dlbridge.tree import Structure

if TYPE_CHECKING:
    from dlbridge.gradients.signature import Signature


class PlainCallee(Callee):
    def __init__(self, name: str) -> None:
        self.name, self.xp = name, importlib.import_module(name)

    def apply(self, call: Call, operands: list[Any], run_info: RunInfo) -> list[Any]:
        """As a caller, which only runs forward."""
        return unaliased(call.run(operands, run_info), operands, self.name)

    def receive(self, x: Any) -> Any:
        if self.xp is not np:  # CuPy cannot mark memory as read-only
            return to(x, self.name, writable=True)
        view = to(x, "numpy").view()
        view.flags.writeable = False
        return view

    def on_device(self, device: Device) -> AbstractContextManager[Any]:
        is_cupy = self.name == "cupy" and device.type == "cuda"
        return self.xp.cuda.Device(device.index) if is_cupy else nullcontext()

    def current_stream(self, device: Device) -> AbstractContextManager[Any] | None:
        return self.xp.cuda.get_current_stream() if self.name == "cupy" else None

    def constant(self, x: Any) -> Any:
        return x if isinstance(x, np.generic) else to(x, self.name, copy=True)

    def conformed(self, x: Any, form: Form) -> Any:
        """A writable array is always a copy, since the caller's autodiff would not see a write."""
        if composite_framework(x) is not None:
            return x
        x = np.asarray(x) if isinstance(x, np.generic) else x
        dtype = form.cast_for(to(x, "dlbridge"))
        return to(x, self.name, dtype=dtype, contiguous=form.contiguous, copy=form.writable or None)

    def follows(self, x: Any) -> bool:
        return False

    def is_result(self, x: Any) -> object:
        return type(x) in (float, complex) or array_framework(x)

    def adopt_results(self, signature: Signature, results: list[Any]) -> list[Any]:
        return self.adopt(results)  # `vjp=` answers for all of them

    def adopt(self, results: list[Any]) -> list[Any]:
        return [
            self.xp.array(to(results[index], self.name)) if self._is_held(results, index)
            else self.xp.asarray(results[index])
            for index in range(len(results))
        ]  # fmt: skip

    def _is_held(self, results: list[Any], index: int) -> bool:
        """Whether the function could write to a result again, as to a buffer that it reuses."""
        if not isinstance(results[index], self.xp.ndarray):
            return False
        held = is_held(results, index)
        if not held and isinstance(results[index].base, self.xp.ndarray):
            held = is_held([results[index].base], 0, by=1)
        if held:
            note_copy("requested", spec_of(results[index]), self.name)
        return held

    def obstacle(self, derivative: Derivative, parent: Program) -> str | None:
        while isinstance(parent, Batched):
            parent = parent.parent
        if parent.signature.options.vjp is None:
            return f"{self.name} has no autodiff. Give its derivative with dl.wrap(..., vjp=)"
        if parent.signature.gives_parts:
            return "vjp= is for dense results. Return the values and the indices side by side"
        if isinstance(derivative, Jvp) or isinstance(parent, Derivative):
            wanted = "forward mode" if isinstance(derivative, Jvp) else "higher derivatives"
            return (
                f"vjp= gives only the first derivative in reverse mode, and no {wanted}. Write "
                "the function in a framework with autodiff, such as dlbridge.ops"
            )
        return None

    def keep(self, program: Program, constants: Arrays, operands: Arrays, wrt: Places) -> Recorded:
        outputs, structure = self.run(program, constants, operands)

        def pull(of: Places, cotangents: Arrays) -> list[Any]:
            Call(program, constants, scene.current.get()).vjp(wrt, of).check()
            residuals = [*operands, *outputs]
            return self._pull(program.replay, constants, residuals, structure, wrt, of, cotangents)

        return outputs, structure, Pullback(pull, operands)

    def vjp(
        self, program: Vjp, constants: Arrays, operands: Arrays, cotangents: Arrays
    ) -> list[Any]:
        structure = None if program.signature.varies else program.signature.results
        gradients = self._pull(
            program.parent, constants, operands, structure, program.wrt, program.of, cotangents
        )
        return [*gradients, self.flag()]

    def _pull(
        self,
        replay: Program,
        constants: Arrays,
        residuals: Arrays,
        structure: Structure | None,
        wrt: Places,
        of: Places,
        cotangents: Arrays,
    ) -> list[Any]:
        if isinstance(replay, Batched):
            count = len(residuals)

            def row(*arrays: Any) -> Any:
                head, tail = arrays[:count], arrays[count:]
                return self._pull(replay.parent, constants, head, structure, wrt, of, tail), None

            everything = [*residuals, *cotangents]
            rows, _ = self.vmap(replay, row, everything, replay.mapped(everything))
            pairs = zip(wrt, rows, strict=True)
            return [self.xp.sum(g, axis=0) if i in replay.shared else g for i, g in pairs]

        signature, now = replay.signature, scene.current.get()
        count = signature.operand_count
        operands, results = residuals[:count], residuals[count:]
        if structure is None:  # only the function can tell the values in it that are no arrays
            structure = self._apart(signature, now.snapshot(), constants, operands)[0][1]
        filled = place(cotangents, of, results)
        filled = [x if index in of else self.xp.zeros_like(x) for index, x in enumerate(filled)]
        arrays = [trees.unflatten(structure, signature.handed(x)) for x in (filled, results)]
        leaves: list[Any] = []
        with scene.for_real(now) as subject:
            args, kwargs = signature.call_arguments(subject, constants, operands)
            assert subject.vjp is not None
            returned = trees.flatten(
                subject.vjp(*arrays, *args, **kwargs),
                lambda x: x is None or self.is_result(x),
                leaves,
            )
        found = _by_argument(signature, returned, len(args), leaves)
        wanted = pick(list(trees.paths(signature.structure)), pick(signature.operand_places, wrt))
        return [
            self._gradient(signature, found, path, operand)
            for path, operand in zip(wanted, pick(operands, wrt), strict=True)
        ]

    def _gradient(
        self, signature: Signature, found: dict[Any, Any], path: tuple[Any, ...], operand: Any
    ) -> Any:
        where = ("args" if path[0] == 0 else "kwargs") + "".join(f"[{s!r}]" for s in path[1:])
        known = [path[:end] for end in range(2, len(path) + 1) if path[:end] in found]
        if known and found[known[0]] is None:
            return self.xp.zeros_like(operand)
        if path not in found:
            raise OutputError(
                f"the vjp of {signature.title} gave no gradient for {where}. It must give a tuple "
                "with one entry for each positional argument, nested as that argument is. Pass "
                "arrays that need a gradient by position."
            )
        given, wanted = spec_of(found[path]), spec_of(operand)
        if given.shape != wanted.shape or given.dtype.code == dtypes.COMPLEX != wanted.dtype.code:
            raise OutputError(
                f"the vjp of {signature.title} gave {given} for {where}, which is {wanted}. A "
                "gradient has its argument's shape, and is real if that is."
            )
        return found[path] if given == wanted else self.astype(found[path], wanted.dtype)


def _by_argument(
    signature: Signature, returned: Structure, count: int, leaves: list[Any]
) -> dict[Any, Any]:
    """What a vjp returned, by the path of the argument that each array is for."""
    is_tuple = returned[0] == "sequence" and len(returned[2]) == count
    sole = signature.structure[2][0][2][0] if count == 1 else None
    if sole is not None and (
        not is_tuple or list(trees.paths(sole)) == list(trees.paths(returned))
    ):
        prefix: tuple[int, ...] = (0, 0)
    else:
        prefix = (0,)
    absent = [x is None for x in leaves]
    leaves[:] = [x for x in leaves if x is not None]  # in place: `adopt` asks who else holds one
    arrays = iter(signature.callee.adopt(leaves))
    return {
        path: None if missing else next(arrays)
        for path, missing in zip(trees.paths(returned, prefix), absent, strict=True)
    }
