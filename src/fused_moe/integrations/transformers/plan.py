"""Reads a transformers MoE block, and refuses it unless one launch computes exactly what it does."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_moe.checkpoints.family import Family
from fused_moe.checkpoints.layouts import is_shared
from fused_moe.checkpoints.settings import Settings
from fused_moe.checks import require
from fused_moe.core.call import example_call
from fused_moe.core.options import Activation, Options
from fused_moe.core.roles import role_of
from fused_moe.integrations.transformers.fp8 import FP8_SETTINGS, SCALES, BlockFp8, is_fp8, scale_blocks
from fused_moe.integrations.transformers.peft import Wrapped, inside
from fused_moe.integrations.transformers.probe import (
    ALPHAS,
    LIMITS,
    check_arithmetic,
    function_of,
    identify,
    is_clamped_mlp,
)
from fused_moe.integrations.transformers.snapshot import (
    FUNCTIONS,
    Snapshot,
    check_global_hooks,
    check_implementation,
    is_overridden,
    study,
    weight_of,
)
from fused_moe.nn.hashing import HashRouter

# Attributes of a block, its router or its experts -> the keys of the config that they were copied from.
_ROUTING = {
    "top_k": "num_experts_per_tok",
    "num_group": "n_group",
    "topk_group": "topk_group",
    "topk_method": "topk_method",
    "norm_topk_prob": "norm_topk_prob",
    "routed_scaling_factor": "routed_scaling_factor",
    "moe_normalize_expert_weights": "moe_normalize_expert_weights",
    "zero_expert_num": "zero_expert_num",
    "route_scale": "routed_scaling_factor",
    "router_scaling_factor": "routed_scaling_factor",
    "norm_min": "moe_norm_min",
    "router_logit_softcapping": "moe_router_logit_softcapping",
    "expert_selection_fn": "expert_selection_fn",
    "num_shared_experts": "num_shared_experts",
    "shared_expert_combination_strategy": "shared_expert_combination_strategy",
}
_SCORE = "score_fn"  # a module of DeepSeek-V4's router, which `check_arithmetic` runs
# What else a block's code may read, besides its family's tensors and the modules that hold them.
_KNOWN = (
    *_ROUTING, "use_expert_bias", "ffn_hidden_size", *FP8_SETTINGS, "identity_expert", _SCORE,
    "fc1_latent_proj", "fc2_latent_proj", "enable_moe_fp32_combine", "is_hash",
)  # fmt: skip


@dataclass(frozen=True)
class Place:
    """Where a module lies in the block."""

    path: tuple[str, ...]
    owner: int  # the index of its parent's place
    snapshot: Snapshot
    tensors: tuple[tuple[str, str], ...]  # role, attribute


@dataclass(frozen=True)
class Planes:
    """Where a plan finds the routed matrices, if they have been packed."""

    holder: int  # the index of the place that has them
    names: tuple[tuple[str, str], ...]  # each one's name in a call, and its attribute
    roles: tuple[str, ...]  # of the floats that they replace
    stand_in: str  # an attribute that has those floats' dtype

    def read(self, plan: Any, holder: nn.Module) -> dict[str, Tensor]:
        """By their names in a call. If the model has been cast, the plan's dtype follows."""
        held: dict[str, Any] = holder._parameters
        if (dtype := held[self.stand_in].dtype) != plan.dtype:
            object.__setattr__(plan, "dtype", dtype)
        return {name: held[attribute] for name, attribute in self.names}


@dataclass(frozen=True)
class Plan:
    """How one launch stands in for a block. It refers to no module or weight, so copies can share it."""

    options: Options
    stock: type  # the block's class in transformers
    places: tuple[Place, ...]
    fp8: BlockFp8 | None = None
    dtype: torch.dtype | None = None  # of x, where the routed experts are quantised and so do not show it
    hash_router: HashRouter | None = None  # it runs before the launch
    planes: Planes | None = None

    def modules(self, block: nn.Module, wrapped: Wrapped) -> list[nn.Module]:
        """The module at each place. The launch skips them, so it checks on each call that it still may.

        PEFT's wrappers are looked through, and added to `wrapped`.
        """
        check_global_hooks()
        stock = self.stock
        modules: list[nn.Module] = []
        for place in self.places:
            snapshot, path = place.snapshot, place.path
            module = modules[place.owner]._modules.get(path[-1]) if path else block
            while type(module) is not snapshot.kind and path and (inner := inside(module)) is not None:
                wrapped.append((module, place.tensors))
                module = inner
            problem = "was removed" if module is None else snapshot.problem(module, None if path else stock)
            if module is None or problem:
                advice = "; call fused_moe.patch(model) again, or unpatch" if type(block) is not stock else ""
                raise ValueError(f"{'.'.join((stock.__name__, *path))} {problem}{advice}")
            if snapshot.gate is not None:
                check_implementation(module)
            modules.append(module)
        return modules

    def tensors(self, family: Family, modules: list[nn.Module]) -> dict[str, Tensor]:
        """The block's tensors by their names in a call. `modules` is the result of that method."""
        stored = {
            role: weight_of(module, attribute)
            for place, module in zip(self.places, modules, strict=True)
            for role, attribute in place.tensors
            if self.planes is None or role not in self.planes.roles
        }
        views = family.memory.views(stored, stored["router"].shape[0] - self.options.identity_experts)
        if self.planes is not None:
            return views | self.planes.read(self, modules[self.planes.holder])
        return views if self.fp8 is None else self.fp8.tensors(views)


def make_plan(block: nn.Module, family: Family, stock: type) -> Plan:
    """The plan of a block of the class `stock`, or a ValueError that says why there is none."""
    tensors = dict(block.named_parameters(remove_duplicate=False)) | dict(block.named_buffers())
    if hashed := (table := family.outside.get("hash_table", "")) in tensors:
        family = family.without("select_bias").naming(hash_table=table)
    roles = _roles(family, block, tensors)
    require(not is_overridden(block, "forward"), "it has had its forward replaced")
    places = _places(block, family, stock, roles)
    plain = replace(family.routing(_settings(block, family)), activation=_activation(block, family))
    options, plan = plain, Plan(plain, stock, places, hash_router=HashRouter.of(plain) if hashed else None)
    # A block that adds noise in training may be patched. Only a call in training mode is refused.
    quiet = tuple(replace(place, snapshot=replace(place.snapshot, jitters=False)) for place in places)
    modules = replace(plan, places=quiet).modules(block, [])
    # Offloaded tensors are on the meta device until they are called, so only the others must share one.
    devices = sorted({str(tensor.device) for tensor in tensors.values()} - {"meta"})
    require(len(devices) <= 1, f"its tensors are split over {' and '.join(devices)}")
    outline = {name: tensor.detach().to("meta") for name, tensor in plan.tensors(family, modules).items()}
    if blocks := _fp8_blocks(family, block, roles):
        fp8 = BlockFp8(blocks, outline)
        options, outline = fp8.add_to(options), fp8.tensors(outline)
        experts: Any = block.experts
        dtype = (experts.config.dtype or outline["router"].dtype) if "up" in blocks else None
        plan = replace(plan, options=options, fp8=fp8, dtype=dtype)
    shape = example_call(options, outline, 0, plan.dtype, family.returns).describe().shape
    check_arithmetic(block, stock, family, plain, len(outline["up"]), shape.shared_width > 0)
    return plan


def _fp8_blocks(family: Family, block: nn.Module, roles: dict[str, str]) -> dict[str, tuple[int, int]]:
    blocks: dict[str, tuple[int, int]] = {}
    for name in roles:
        if name.endswith(SCALES):
            require(not family.memory.transposed, "transformers' FP8 experts do not fit this family's block")
            holder = block.get_submodule(name.rpartition(".")[0])
            blocks |= scale_blocks(holder, roles[name.removesuffix(SCALES)])
    return blocks


def _roles(family: Family, block: nn.Module, tensors: dict[str, Tensor]) -> dict[str, str]:
    """Each tensor's role, by its name in the block."""
    roles, idle = {name: role for role, name in family.memory.names.items()}, set()
    for role, name in family.memory.names.items():
        if name + SCALES in tensors and is_fp8(block.get_submodule(name.rpartition(".")[0])):
            if tensors[name].element_size() == 1:
                problem = f"its {name + SCALES} quantises a router, which one launch cannot read"
                require(role_of(role).quantizable, problem)
                roles[name + SCALES] = f"{role}_scales"
            else:  # the checkpoint left it in 16 bits, and the module ignores its scales
                idle.add(name + SCALES)
    for name, tensor in tensors.items():
        require(
            name in roles or name in idle,
            f"one launch has no place for its {name} (an adapter, a bias or a scale?)",
        )
        kind = type(tensor)
        require(kind in (nn.Parameter, Tensor), f"its {name} is a {kind.__name__}: sharded or quantised")
    # A block with no shared expert has empty matrices for it, or none.
    sizes = [tensors[name].numel() for name, role in roles.items() if is_shared(role) and name in tensors]
    if not (sizes and all(sizes)):
        roles = {name: role for name, role in roles.items() if not is_shared(role)}
    for name in roles:
        require(name in tensors, f"it has no {name}")
    return roles


def _places(block: nn.Module, family: Family, stock: type, roles: dict[str, str]) -> tuple[Place, ...]:
    named = dict(block.named_modules(remove_duplicate=False))
    steps = {step for name in family.memory.names.values() for step in name.split(".")}
    known = {*_KNOWN, *steps, *(step + SCALES for step in steps)}
    holders = [(role, *name.rpartition(".")[::2]) for name, role in roles.items()]
    places = []
    for name, module in named.items():
        path, kind = (tuple(name.split(".")), type(module)) if name else ((), stock)
        if path and path[-1] not in FUNCTIONS:  # activations are judged by what they compute
            own = kind in (nn.Linear, nn.Identity) or kind.__module__ == stock.__module__ or is_fp8(module)
            own = own or (path[-1] == _SCORE and kind.__module__ == "transformers.activations")
            require(own, f"its {name} is a {kind.__name__}, not the model's own class")
        label, records = ".".join((stock.__name__, *path)), path[:1] == (family.router,)
        reproduced = {*known, *LIMITS, *ALPHAS} if is_clamped_mlp(module) else known
        snapshot = study(module, label, kind, reproduced, called=not path, records=records)
        tensors = tuple((role, attribute) for role, holder, attribute in holders if holder == name)
        places.append(Place(path, list(named).index(name.rpartition(".")[0]), snapshot, tensors))
    return tuple(places)


def _settings(block: nn.Module, family: Family) -> Settings:
    """The live attributes, which the stock block obeys whatever its config says by now."""
    attributes = vars(block.experts) | vars(block) | vars(block.get_submodule(family.router))
    return Settings(
        "the router", {key: attributes[name] for name, key in _ROUTING.items() if name in attributes}
    )


def _activation(block: nn.Module, family: Family) -> Activation:
    owners = [
        module
        for module in block.modules()
        if function_of(module) or hasattr(module, "_apply_gate") or is_clamped_mlp(module)
    ]
    found = {identify(module, family.memory.gated) for module in owners}
    require(len(found) == 1, "its routed and shared experts have different activations")
    return found.pop()
