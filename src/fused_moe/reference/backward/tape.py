"""Small steps are recomputed under autograd, so that their derivatives need not be written down."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

Named = dict[str, Tensor]


class Tape:
    """One run of a function, which can then be differentiated once in its wanted inputs: by default, all.

    The function runs when it is first asked about.
    """

    def __init__(
        self,
        function: Callable[[Named], Named],
        inputs: Mapping[str, Tensor],
        wanted: Iterable[str] | None = None,
    ) -> None:
        names = inputs if wanted is None else [name for name in wanted if name in inputs]
        self._leaves = {name: inputs[name].detach().requires_grad_() for name in names}
        self._function, self._inputs = function, {**inputs, **self._leaves}

    @functools.cached_property
    def _results(self) -> Named:
        with torch.enable_grad():
            return self._function(self._inputs)

    def result(self, name: str) -> Tensor:
        return self._results[name].detach()

    def has(self, name: str) -> bool:
        return name in self._results

    def needs(self, name: str) -> bool:
        """Whether a result depends on a wanted input."""
        return self.has(name) and self._results[name].requires_grad

    def pull(self, seeds: Named) -> Named:
        """Turn the gradients of some results into those of the wanted inputs that they depend on."""
        names = list(filter(self.needs, seeds))
        ends, leaves = [self._results[name] for name in names], self._leaves
        self._results, self._leaves, self._inputs = {}, {}, {}
        if not ends:
            return {}
        found = torch.autograd.grad(ends, list(leaves.values()), [seeds[n] for n in names], allow_unused=True)
        return {name: value for name, value in zip(leaves, found, strict=True) if value is not None}
