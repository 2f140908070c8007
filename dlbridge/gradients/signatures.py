"""A wrapped function, for one structure of arguments and one set of static values."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dlbridge import tree as trees
from dlbridge.bridge import auditing
from dlbridge.dtypes import BY_NAME, DType
from dlbridge.errors import BridgeError, type_name
from dlbridge.frameworks import framework_named
from dlbridge.gradients import shapes, statics
from dlbridge.gradients.errors import (
    CapturedParameterWarning,
    GradientError,
    NoDerivativeError,
    OutputError,
)
from dlbridge.gradients.programs import Forward, Outputs, Places, pick, place
from dlbridge.gradients.shapes import Description, Spec
from dlbridge.gradients.systems import composite_framework
from dlbridge.tree import Structure

if TYPE_CHECKING:
    from dlbridge.gradients.systems.base import Callee

_DESCRIPTIONS_KEPT = 256
_INT64 = BY_NAME["int64"]
_WANTS_INT64 = re.compile(r"\b(long|LongTensor|int64)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """The arguments of `wrap`."""

    function: Callable[..., Any]
    callee: Callee
    outputs: Any
    vjp: Callable[..., Any] | None
    verify: bool
    training: bool | None
    integers: DType | None


def flatten(
    tree: Any, is_array: Callable[[Any], object], but: str | None = None
) -> tuple[list[Any], Structure] | None:
    """None if it holds a sparse or ragged array, other than of the framework `but`."""
    leaves: list[Any] = []
    found = []

    def is_leaf(x: Any) -> object:
        if (owner := composite_framework(x)) is not None and owner != but:
            found.append(x)
            return True
        return is_array(x)

    structure = trees.flatten(tree, is_leaf, leaves)
    return None if found else (leaves, structure)


def joined(tree: Any, framework: str) -> Any:
    """With this framework's sparse and ragged arrays in the place of their parts."""
    from dlbridge.gradients import composites

    return composites.joined(tree, framework)


def _few(specs: Sequence[Spec]) -> str:
    shown = specs if len(specs) <= 6 else [*specs[:2], "...", *specs[-3:]]
    return ", ".join(map(str, shown))


class Signature:
    def __init__(
        self,
        options: Options,
        structure: Structure,
        frameworks: Sequence[str],
        caller: str,
        compiles: bool,
    ) -> None:
        self.options, self.callee, self.structure = options, options.callee, structure
        self.title = getattr(options.function, "__name__", None) or type_name(options.function)
        self.constant_places = tuple(i for i, name in enumerate(frameworks) if name != caller)
        self.converted = [frameworks[i] != self.callee.name for i in self.constant_places]
        """For each constant, whether it came from another framework than the callee's."""
        self.operand_places = tuple(i for i, name in enumerate(frameworks) if name == caller)
        self.operand_count = len(self.operand_places)
        self.compiles = compiles
        """Whether it is worth compiling what is derived from it."""
        self.notes: dict[Any, Any] = {}
        """For the callee: what it has learnt about the function."""
        self.results: Structure = trees.LEAF
        """The structure of the results, as last seen or inferred."""
        self.varies = False
        """True once two calls have returned different structures."""
        self._has_results = False
        self.promised: list[Structure] = []
        """The structures that callers have been told while tracing."""
        self.state_refusal: Callable[[], Exception] | None = None
        """Set by a caller that may give a replay the random state of another run."""
        self.draws = False
        """Whether the function has been seen to draw from its framework's global generator."""
        self.unfollowed: Places = ()
        """The results that were computed outside the callee's framework, and so its autodiff."""
        self.differentiable = True
        """Whether the caller has autodiff."""
        self.warns = True
        """Whether captured parameters are still to be reported."""
        self.takes_parts = self.gives_parts = False
        """Whether there are sparse or ragged arrays among the arguments, and the results."""
        self.forward = Forward(self)
        self._described: dict[Any, Description] = {}

    def arguments(self, constants: Sequence[Any], operands: Sequence[Any]) -> Any:
        """The `args` and `kwargs` of the function."""
        if constants:
            leaves = place(operands, self.operand_places, [*constants, *operands])
            operands = place(constants, self.constant_places, leaves)
        return trees.unflatten(self.structure, operands)

    def call_arguments(self, constants: Sequence[Any], operands: Sequence[Any]) -> Any:
        """As `arguments`, from the callee's arrays, in the form that the function is to get."""
        if (integers := self.options.integers) is not None:
            constants = [self.callee.widened(x, integers) for x in constants]
            operands = [self.callee.widened(x, integers) for x in operands]
        handed = self.callee.handed(constants), self.callee.handed(operands)
        return self.joined(self.arguments(*handed))

    def joined(self, arguments: Any) -> Any:
        return joined(arguments, self.callee.name) if self.takes_parts else arguments

    def invoke(self, constants: Sequence[Any], operands: Sequence[Any]) -> Outputs:
        args, kwargs = self.call_arguments(constants, operands)
        try:
            result = self.options.function(*args, **kwargs)
        except Exception as error:
            self._suggest_integers(error, [*constants, *operands])
            raise
        arrays, structure = self._flat_results(result, self.callee.is_result)
        del result, args, kwargs, operands  # `adopt` asks who else holds an array
        for promised in self.promised if self.options.outputs is not None else ():
            # `outputs=` may spell a structure in another way: a list for a tuple, or sorted keys.
            if structure != promised and (order := trees.arrange(structure, promised)) is not None:
                arrays, structure = pick(arrays, order), promised
        arrays = self.callee.adopt_results(self, arrays)
        if statics.differ(structure, self.results):
            statics.refuse_hidden_arrays(self.title, structure)
        self._note_results(structure)
        return arrays, structure

    def _flat_results(
        self, results: Any, is_array: Callable[[Any], object]
    ) -> tuple[list[Any], Structure]:
        if flat := flatten(results, is_array):
            return flat
        from dlbridge.gradients.composites import split

        self.gives_parts = True
        return split(results, is_array)

    def _suggest_integers(self, error: Exception, arrays: Sequence[Any]) -> None:
        """JAX has int32 where PyTorch's losses and indexing want int64."""
        message = error.args[0] if len(error.args) == 1 else None
        if not isinstance(message, str) or not _WANTS_INT64.search(message):
            return
        if self.options.integers is None and any(shapes.widens_to(x, _INT64) for x in arrays):
            advice = 'To widen the integer arguments, pass integers="int64" to dl.wrap or'
            error.args = (f"{message}\n{advice} dl.as_function.",)

    def check_followed(self, of: Places, cotangents: Sequence[Any] | None = None) -> None:
        """Some callers pass zeros as the cotangent of a result that they do not use."""
        for position, index in enumerate(of if self.unfollowed else ()):
            if index in self.unfollowed and (
                cotangents is None or self.callee.is_set(cotangents[position] != 0)
            ):
                title = framework_named(self.callee.name).title
                raise NoDerivativeError(
                    f"cannot differentiate a result of {self.title} that is no {title} tensor: "
                    f"{title}'s autodiff has not seen how it was made. Compute it with {title}'s "
                    "ops, or use dl.wrap(..., 'numpy', vjp=). If it is a constant, return it as a "
                    f"{title} tensor."
                )

    def _note_results(self, structure: Structure) -> None:
        self.varies = self.varies or (self._has_results and statics.differ(structure, self.results))
        self.results, self._has_results = structure, True

    def describe(self, constants: Sequence[Any], operands: Sequence[Spec]) -> Description:
        """The results for such operands, without them."""
        if shapes.is_concrete(operands):
            key = (*operands, *[(x.shape, x.dtype) for x in constants])
            if key not in self._described:
                if len(self._described) >= _DESCRIPTIONS_KEPT:
                    self._described.clear()
                self._described[key] = self._describe(constants, operands)
            description = self._described[key]
        else:
            description = self._describe(constants, operands)
        self._note_results(description[1])
        if self.results not in self.promised:
            self.promised.append(self.results)
        return description

    def forget_shapes(self) -> None:
        """A new trace must infer again: the function may depend on something that has changed."""
        self._described.clear()

    def _describe(self, constants: Sequence[Any], operands: Sequence[Spec]) -> Description:
        declared = self.options.outputs
        if declared is None:
            return self._infer(constants, operands)
        if callable(declared):
            args, kwargs = self.arguments(constants, operands)
            declared = declared(*args, **kwargs)
        leaves, structure = self._flat_results(declared, shapes.looks_like_array)
        if not leaves:
            raise OutputError(
                f"outputs= of {self.title} gives {declared!r}, which describes no array. Give an "
                "object with .shape and .dtype for each, such as an example array."
            )
        return [shapes.spec_of(leaf) for leaf in leaves], structure

    def _infer(self, constants: Sequence[Any], operands: Sequence[Spec]) -> Description:
        try:
            if not self.takes_parts:
                return self.callee.describe(self, constants, operands)
            from dlbridge.gradients.composites import trial

            with trial():
                return self.callee.describe(self, constants, operands)
        except (BridgeError, Warning):
            raise
        except Exception as error:
            raise OutputError(
                f"cannot infer the results of {self.title} for {_few(operands)}: without real "
                f"data it raised {type_name(error)}: {error}\nIf it needs real data, describe "
                "its results with dl.wrap(..., outputs=)."
            ) from error

    def check_results(
        self, outputs: Sequence[Any], structure: Structure | None, expected: Sequence[Spec]
    ) -> None:
        fits = len(outputs) == len(expected) and all(map(shapes.fits, outputs, expected))
        if fits and (structure is None or structure in self.promised):
            return
        found = [shapes.spec_of(x) for x in outputs]
        if structure is not None:
            found = trees.unflatten(structure, found)
            expected = trees.unflatten(self.promised[-1], [*expected, *[None] * len(outputs)])
        raise OutputError(
            f"{self.title} returned {found}, but it was traced as returning {expected}. Under a "
            "trace, shapes and all values that are no arrays must not depend on the data. Return "
            "arrays of a fixed shape, and describe them with dl.wrap(..., outputs=) if need be."
        )

    def drift_error(self) -> GradientError:
        return GradientError(
            f"{self.title} was run again for its derivative and gave other results, so the "
            "derivative would be wrong. It draws random numbers that cannot be replayed, or reads "
            "something that has changed since. Pass the seed or that value as an argument. If the "
            "difference is only rounding, use dl.wrap(..., verify=False)."
        )

    def warn_of_captured(self, parameters: Sequence[Any], advice: str) -> None:
        if not (parameters and self.warns):
            return
        shown = _few([shapes.spec_of(x) for x in parameters])
        auditing.warn(
            f"{self.title} uses trainable parameters that are not its arguments ({shown}). They "
            f"will get no gradient. {advice}.",
            CapturedParameterWarning,
        )
        self.warns = False
