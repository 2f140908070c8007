"""The parts of `as_function` and `as_module` that need PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dlbridge._capsule import to
from dlbridge.errors import ArgumentError, ArgumentTypeError, a_type
from dlbridge.frameworks import resolve_target
from dlbridge.gradients import trees
from dlbridge.gradients.systems import array_framework
from dlbridge.gradients.wrapping import wrap


def module_to_function(
    module: Any, target: Any, options: dict[str, Any]
) -> tuple[Callable[..., Any], Any]:
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(
            f"as_function takes a torch.nn.Module, not {a_type(module)}. For a function, use "
            "dl.wrap."
        )
    trained = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    names = set(trained)

    def function(parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
        if missing := names.difference(parameters):
            raise ArgumentError(f"the parameters lack {', '.join(sorted(missing))}.")
        if (extra := set(parameters) - names) and (unknown := extra - set(module.state_dict())):
            raise ArgumentError(f"the module has no {', '.join(sorted(unknown))}.")
        return torch.func.functional_call(module, dict(parameters), args, kwargs)

    function.__name__ = type(module).__name__
    function.module = module  # type: ignore[attr-defined]  # whose mode tells if it may write
    return wrap(function, "torch", **options), to(trained, target, copy=True) if trained else {}


class FunctionModule(torch.nn.Module):  # type: ignore[misc]
    """A function of another framework, with its parameters in a tree of submodules."""

    def __init__(
        self, function: Callable[..., Any], parameters: Any, framework: Any, options: dict[str, Any]
    ) -> None:
        super().__init__()
        self._recipe = function, resolve_target(framework)[0].name, options
        self._wrapped = wrap(function, framework, **options)
        leaves: list[Any] = []
        self._structure = trees.flatten(parameters, array_framework, leaves)
        self._paths: list[tuple[str, ...]] = []
        made: dict[int, Any] = {}
        for path, leaf in zip(trees.paths(self._structure), leaves, strict=True):
            if id(leaf) not in made:  # tied weights stay tied
                tensor = to(leaf, "torch", copy=True)
                trains = tensor.is_floating_point() or tensor.is_complex()
                made[id(leaf)] = torch.nn.Parameter(tensor) if trains else tensor
            self._add(path or ("weight",), made[id(leaf)])

    def _add(self, path: tuple[Any, ...], tensor: Any) -> None:
        owner, names = self, []
        for step in path[:-1]:
            children = dict(owner.named_children())
            names.append(_free_name(owner, step, children))
            if names[-1] not in children:
                owner.add_module(names[-1], torch.nn.Module())
            owner = getattr(owner, names[-1])
        names.append(_free_name(owner, path[-1], ()))
        if isinstance(tensor, torch.nn.Parameter):
            owner.register_parameter(names[-1], tensor)
        else:
            owner.register_buffer(names[-1], tensor)
        self._paths.append(tuple(names))

    def parameter_tree(self) -> Any:
        """The module's own tensors, nested as the function takes them."""
        leaves = [functools.reduce(getattr, path, self) for path in self._paths]
        return trees.unflatten(self._structure, leaves)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped(self.parameter_tree(), *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_wrapped"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        function, framework, options = self._recipe
        self._wrapped = wrap(function, framework, **options)


def _free_name(owner: Any, step: Any, reusable: Any) -> str:
    """A key as an attribute's name, which may have no dot and must not hide one such as `train`."""
    name = str(step).replace(".", "_") or "_"
    while hasattr(owner, name) and name not in reusable:
        name += "_"
    return name
