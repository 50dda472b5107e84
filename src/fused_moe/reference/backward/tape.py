"""Small steps are run again under autograd, so that their derivatives need not be written down."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

Named = dict[str, Tensor]


class Tape:
    """One run of a function, which can then be differentiated once in its wanted inputs."""

    def __init__(
        self, function: Callable[[Named], Named], inputs: Mapping[str, Tensor], wanted: Iterable[str]
    ) -> None:
        self._leaves = {name: inputs[name].detach().requires_grad_() for name in wanted if name in inputs}
        with torch.enable_grad():
            self.results = function({**inputs, **self._leaves})

    def pull(self, seeds: Mapping[str, Tensor]) -> Named:
        """Turn the gradients of some results into those of the wanted inputs that they depend on."""
        ends = {name: end for name, end in self.results.items() if name in seeds and end.requires_grad}
        if not ends:
            return {}
        leaves, given = list(self._leaves.values()), [seeds[name] for name in ends]
        found = torch.autograd.grad(list(ends.values()), leaves, given, allow_unused=True)
        return {name: value for name, value in zip(self._leaves, found, strict=True) if value is not None}
