"""Chooses the backend of the experts' backward pass, and plans each kind of call once."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from fused_moe.config import backward, tables
from fused_moe.config.config import Card, bucket
from fused_moe.core.roles import ROLES, SAVED
from fused_moe.core.spec import Spec, Tensors
from fused_moe.core.views import join
from fused_moe.reference.backward import experts as reference
from fused_moe.reference.backward.experts import BOTH
from fused_moe.runtime import plans, registry

Plan = Callable[[Tensors], dict[str, Tensor]]

BY_TOKEN = ("x", "ids", "weights", "shared_weights", "adapters", "d_y", "d_activations", *SAVED)
_HELD = {name for name, role in ROLES.items() if role.bank and "router" not in name} | {"expert_map", BOTH}


def experts(spec: Spec, tensors: Tensors, wanted: Collection[str]) -> dict[str, Tensor]:
    """As `reference.backward.experts.gradients`, on the backend that the registry chooses."""
    read, joined = operands(spec, tensors, wanted)
    key = spec, *wanted, *read, joined
    return plans.lookup(key, list(read.values()), lambda: make(spec, read, wanted, joined))(read)


def operands(spec: Spec, tensors: Tensors, wanted: Collection[str]) -> tuple[dict[str, Tensor], Any]:
    """The tensors that the pass reads, and the slices of BOTH's rows if gate and up are read as that."""
    read = {name: tensors[name].contiguous() for name in BY_TOKEN if name in tensors}
    read |= {name: tensor for name, tensor in tensors.items() if name in _HELD}
    floats = "gate" in read and not {"gate", "up"} & {*spec.formats, *spec.reduced}
    if not (joined := floats and join(read["gate"], read["up"])):
        return read, ()
    both, *halves = joined
    # Interleaved gate and up are faster as two matrices, unless neither would have a contiguous axis.
    if halves[0].step is None or both.stride(1) == 1 or BOTH in wanted:
        return read | {BOTH: both}, tuple((half.start, half.stop, half.step) for half in halves)
    return read, ()


def make(spec: Spec, tensors: Tensors, wanted: Collection[str], joined: Any) -> Plan:
    """The plan for a result of `operands`."""
    x = tensors["x"]
    card = registry.choose(spec.shape, len(x), x.device, spec.options.batch_invariant, spec.routed).card
    # The kernel would write a reordered matrix's products in the stored order of its columns.
    if card is None or any(format.order for format in spec.formats.values()):
        return functools.partial(reference.gradients, spec, wanted=wanted)
    from fused_moe.runtime.backward import arguments, launch  # import Triton

    request = arguments.BackwardRequest(spec, frozenset(wanted), joined, config_for(card, spec, len(x)), card)
    return launch.plan(request, tensors)


def config_for(card: Card, spec: Spec, tokens: int) -> backward.BackwardConfig:
    """The forced config, or else a table's, or else the heuristic's."""
    if (forced := registry.OVERRIDE.get().backward) is not None:
        backward.check(forced, card, spec.shape)
        return forced
    found = tables.BACKWARD.lookup(card, spec.shape, bucket(tokens))
    return found[0] if found else backward.heuristic(card, spec.shape, bucket(tokens), spec.routed)
