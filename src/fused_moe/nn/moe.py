"""`MoE`: a layer's tensors and options as an ordinary `nn.Module`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fused_moe.checks import require, require_choice, require_count
from fused_moe.core import pairing
from fused_moe.core.call import Call, Matrix, example_call, flatten, implied_dtype, inputs_of
from fused_moe.core.options import CONTROLS, KEYWORDS, Activation, Options
from fused_moe.core.origin import Origin
from fused_moe.core.roles import ADAPTERS, EXACT, HELD, MATRICES, PARAMETERS, PLANE_NAMES
from fused_moe.core.spec import FLOATS, Spec, matrix_of
from fused_moe.formats.packed import Packed
from fused_moe.nn import attributes, initialization, packing
from fused_moe.nn.lora import Adaptable
from fused_moe.runtime import compat
from fused_moe.runtime.explain import explain


@dataclass(frozen=True)
class Biases:
    """A layer's biases, each of which is optional."""

    router: Tensor | None = None  # [E], added to the logits
    gate: Tensor | None = None  # [E, I]
    up: Tensor | None = None  # [E, I]
    down: Tensor | None = None  # [E, H], added before the routing weight


@dataclass(frozen=True)
class Shared:
    """An expert that every token uses. It has the layer's activation, and `scale` does not apply to it."""

    gate: Matrix | None  # [S, H]
    up: Matrix  # [S, H]
    down: Matrix  # [H, S]
    router: Tensor | None = None  # [1, H]; the output is multiplied by sigmoid(x . router)


@dataclass(frozen=True)
class Norm:
    """Normalises the input of the router and the experts, then multiplies it by `weight + offset`."""

    weight: Tensor  # [H]
    bias: Tensor | None = None
    kind: str = "rms"  # or "layer"
    epsilon: float = 1e-6
    offset: float = 0.0


class MoE(Adaptable):
    """A Mixture-of-Experts layer that runs in one launch. It shares the tensors that it is given.

    router [E, H], or None when every call brings logits or ids; gate and up [E, I, H]; down [E, H, I].
    With `gate=None` the activation is ungated. Any expert matrix may be a `Quantized` or a `Packed`.

    score            "softmax", "sigmoid" or "sqrt_softplus"
    renormalize      divide the chosen scores by their sum plus `epsilon`
    select_bias      [E], added to the scores for choosing only
    scale            multiplies the routing weights: a number, or [E]
    activation       a function's name, or an `Activation`
    weight_on_input  the routing weight multiplies an expert's input, not its output
    residual         return `x + residual * moe(x)`
    expert_map       [routed experts] integers: each one's place in `up`, or -1 if it lives elsewhere
    dtype            of x, where every matrix is quantised; by default the router's, or bfloat16
    quantize_activations  with many tokens, round the inputs of FP8 or INT8 experts to 8 bits too

    `groups` is a `Groups`. The routing controls are keywords too: see `Options`, or docs/routing.md.
    """

    _computes = False  # `attributes.computes(self)`, kept here to save each call the time

    def __init__(
        self,
        router: Tensor | None,
        gate: Matrix | None,
        up: Matrix,
        down: Matrix,
        top_k: int,
        *,
        select_bias: Tensor | None = None,
        scale: float | Tensor = 1.0,
        activation: str | Activation = "silu",
        biases: Biases | None = None,
        shared: Shared | None = None,
        norm: Norm | None = None,
        expert_map: Tensor | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in KEYWORDS]:
            raise TypeError(f"MoE got an unexpected keyword argument {unknown[0]!r}")
        for name, value, kind in (
            ("biases", biases, Biases),
            ("shared", shared, Shared),
            ("norm", norm, Norm),
        ):
            require(value is None or isinstance(value, kind), f"{name} must be a fused_moe.{kind.__name__}")
        tensors = {"router": router, "gate": gate, "up": up, "down": down}
        tensors |= {"select_bias": select_bias, "expert_map": expert_map}
        if isinstance(scale, Tensor):
            tensors["expert_scale"], scale = scale, 1.0
        if biases is not None:
            tensors |= {f"{name}_bias": tensor for name, tensor in vars(biases).items()}
        if shared is not None:
            tensors |= {f"shared_{name}": tensor for name, tensor in vars(shared).items()}
        if norm is not None:
            tensors |= {"norm_weight": norm.weight, "norm_bias": norm.bias}
            options |= {"norm": norm.kind, "norm_epsilon": norm.epsilon, "norm_offset": norm.offset}
        if not isinstance(activation, Activation):
            activation = Activation(activation)
        self._adopt(Options(top_k, scale=scale, activation=activation, **options), tensors, dtype)

    @classmethod
    def from_sizes(
        cls,
        hidden: int,
        width: int,
        experts: int,
        top_k: int,
        *,
        gated: bool = True,
        shared_width: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Self:
        """A new, trainable layer. `width` is an expert's intermediate size; `options` are those of `MoE`."""
        for name, size in (("hidden", hidden), ("width", width), ("experts", experts)):
            require_count(name, size)
        require_choice("dtype", dtype, (None, *FLOATS))
        weightless = {name: options.get(name, 0) for name in ("identity_experts", "null_experts")}
        rows, like = (
            experts + Options(top_k, **weightless).weightless,
            torch.empty(0, device=device, dtype=dtype),
        )
        new = functools.partial(initialization.parameter, dtype=like.dtype, device=like.device)
        pair = functools.partial(
            initialization.gate_and_up, gated=gated, dtype=like.dtype, device=like.device
        )
        own = ["router", "gate", "up", "down"]
        if shared_width:
            require_count("shared_width", shared_width)
            require("shared" not in options, "pass shared_width or shared, not both")
            options["shared"] = Shared(*pair(shared_width, hidden), new(hidden, shared_width))
            own += ["shared_gate", "shared_up", "shared_down"]
        layer = cls(
            new(rows, hidden), *pair(experts, width, hidden), new(experts, hidden, width), top_k, **options
        )
        initialization.reset({name: each for name, each in layer.tensors.items() if name in own}, 0)
        return layer

    def reset_parameters(self) -> None:
        """Start afresh, as after `to_empty`. Adapters and an `expert_map` stay as they are."""
        initialization.reset(self.tensors, self.options.norm_offset)

    @classmethod
    def from_tensors(
        cls,
        options: Options,
        tensors: Mapping[str, Matrix | None],
        dtype: torch.dtype | None = None,
        origin: Origin | None = None,
    ) -> Self:
        """Build a layer from tensors under the names of its `state_dict`."""
        layer = cls.__new__(cls)
        packing.check(options.formats, tensors.get(packing.NAME))
        layer._adopt(options, {name: each for name, each in tensors.items() if name != packing.NAME}, dtype)
        layer.origin = origin or Origin()
        return layer

    def _adopt(
        self, options: Options, tensors: Mapping[str, Matrix | None], dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        require_choice("dtype", dtype, (None, *FLOATS))
        options, present = flatten(options, tensors)
        self._options = options
        # Tensors that need a gradient and had to be wrapped as parameters, so that none would reach them
        self._cut: set[str] = set()
        self._dtype = example_call(options, present, 0, dtype).describe().dtype
        self._slotted = not present.keys().isdisjoint(ADAPTERS)
        planes = [name for matrix, _ in options.formats for name in PLANE_NAMES[matrix].values()]
        if planes:
            self.register_state_dict_post_hook(_note_packing)
        for name in dict.fromkeys([*PARAMETERS, *planes]):
            tensor = present.get(name)
            if tensor is None and name in ADAPTERS:  # each name would cost every call time
                continue
            if tensor is not None and name != "select_bias" and _awaits_gradient(tensor):
                tensor = nn.Parameter(tensor)
                tensor.register_hook(functools.partial(_refuse_gradient, self._cut, name))
                self._cut.add(name)
            if name in planes:
                if tensor is not None:
                    self.register_buffer(name, tensor.detach())
            elif name in EXACT and not (name == "expert_scale" and _is_trainable(tensor)):
                widen = tensor is not None and tensor.is_floating_point()
                self.register_buffer(name, tensor.detach().float() if widen else tensor)  # type: ignore[union-attr]
            elif tensor is None or isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self._write_packing()

    @torch.inference_mode(False)  # or a later `load_state_dict` could not write to it
    def _write_packing(self) -> None:
        if self.options.formats:
            self.register_buffer(
                packing.NAME, packing.as_tensor(self.options.formats, self.tensors["up"].device)
            )

    def __setattr__(self, name: str, value: Any) -> None:
        attributes.check_assignment(self, name, value, type(self).forward is not MoE.forward)
        super().__setattr__(name, value)
        vars(self)["_computes"] = attributes.computes(self)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        vars(self)["_computes"] = attributes.computes(self)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Absent buffers go last, since `torch.export` miscounts those that follow one."""
        super().register_buffer(name, tensor, persistent)
        for absent in [key for key, buffer in self._buffers.items() if buffer is None]:
            self._buffers[absent] = self._buffers.pop(absent)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._cut.clear()
        return super().requires_grad_(requires_grad)

    def set_controls(self, **controls: Any) -> Self:
        """Change some of the routing controls in place. They have the names of their keywords."""
        for name in controls:
            require_choice("a routing control", name, CONTROLS)
        options = replace(self.options, **controls)
        example_call(options, self.tensors, 0, self.dtype).describe()
        self._options = options
        return self

    @property
    def options(self) -> Options:
        """Every setting that is not a tensor."""
        return self._options

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What a call computes with, by name. A parametrised or pruned tensor is given by its result."""
        held = self._parameters | self._buffers | {packing.NAME: None}
        if self._computes:
            attributes.recompute(self)
            held = attributes.with_computed(self, held)
        return {name: tensor for name, tensor in held.items() if tensor is not None}

    @property
    def matrices(self) -> dict[str, Tensor | Packed]:
        """The experts' matrices by name, a quantised one as a `Packed`."""
        tensors = self.tensors
        return {name: matrix_of(self.options, tensors, name) for name in MATRICES if name in tensors}

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of x."""
        tensors = self.tensors
        return (implied_dtype(tensors) or self._dtype) if self.options.formats else tensors["up"].dtype

    @property
    def spec(self) -> Spec:
        """The description of an ordinary call; `spec.shape` has the sizes."""
        return example_call(self.options, self.tensors, 0, self.dtype).describe()

    @property
    def num_parameters(self) -> int:
        """A quantised matrix counts as its weights, without their scales."""
        quantized = [matrix.shape for matrix in self.matrices.values() if isinstance(matrix, Packed)]
        return sum(size.numel() for size in (*quantized, *(each.shape for each in self.parameters())))

    @property
    def nbytes(self) -> int:
        """The memory of all the layer's tensors."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        valid: Tensor | None = None,
        adapters: Tensor | None = None,
        protect: Tensor | None = None,
        outputs: Sequence[str] = (),
    ) -> Any:
        """Run the layer on x [..., H], from its router, from `logits`, or from `ids` and `weights`.

        valid    one integer on the device; rows from that count on read no expert and return zeros
        adapters integers that broadcast to x [...]: each token's adapter slot, or -1; by default 0
        protect  booleans that broadcast likewise: true where a token's experts are not to be pruned
        outputs  any of "logits", "ids", "weights", "normed", "activations", "dropped", and "counts", the
                 number of tokens for each row of the router; gives `(y, *those)`
        """
        tensors = {"x": x, **self._parameters, **self._buffers, packing.NAME: None}
        if self._computes:
            tensors = attributes.with_computed(self, tensors)
        routed = logits is not None or ids is not None or weights is not None
        if not (routed or outputs) and valid is None and adapters is None and protect is None:
            return self._run_routed(self._options, tensors)[0]
        require(not isinstance(outputs, str), "outputs must be a list of names, not one string")
        tensors |= inputs_of(
            x, adapters=adapters, protect=protect, logits=logits, ids=ids, weights=weights, valid=valid
        )
        if "counts" in outputs:
            return self._with_counts(tensors, ("y", *outputs))
        results = self._run_routed(self._options, tensors, ("y", *outputs))
        return tuple(results) if outputs else results[0]

    def _with_counts(self, tensors: dict[str, Any], outputs: Sequence[str]) -> tuple[Tensor, ...]:
        """The launch gives the ids, and torch counts them without waiting for the device."""
        given = tensors.get("ids")
        asked = [name for name in dict.fromkeys(outputs) if name != "counts"]
        asked += ["ids"] * (given is None and "ids" not in asked)
        results = dict(zip(asked, self._run_routed(self._options, tensors, asked), strict=True))
        ids = (results["ids"] if given is None else given).reshape(-1, self._options.top_k).long()
        mapped = tensors.get("expert_map")
        rows = len(tensors["up"] if mapped is None else mapped) + self._options.weightless
        chosen = (ids >= 0) & (ids < rows)
        if (valid := tensors.get("valid")) is not None:
            chosen &= torch.arange(len(ids), device=ids.device)[:, None] < valid
        results["counts"] = ids.new_zeros(rows).scatter_add(
            0, ids.where(chosen, 0).flatten(), chosen.flatten().long()
        )
        return tuple(results[name] for name in outputs)

    def example_calls(self, tokens: int) -> list[Call]:
        """What `warmup` compiles."""
        return [example_call(self.options, self.tensors, tokens, self.dtype)]

    def explain(self, *tokens: int, card: str | None = None) -> str:
        """The backend and the config of `layer(x)` at these token counts, by default all, and the reasons.

        card  a name such as "h200", in place of the layer's own device
        """
        (call,) = self.example_calls(1)
        return explain(call.options, call.tensors, tokens, card)

    def _route_sizes(self) -> tuple[int, int]:
        return self.spec.real, self.options.top_k

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = {name: buffer for name, buffer in self._buffers.items() if name in HELD}
        exact = {name: tensor.data for name, tensor in self.named_parameters(recurse=False) if name in EXACT}
        if self.options.formats:  # there may be no tensor to carry the dtype
            self._dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        super()._apply(pairing.moving(self._parameters, fn), recurse)
        for name, old in before.items():
            new = self._buffers[name]
            if old is not None and new is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        for name, old in exact.items():
            parameter = self.get_parameter(name)
            if parameter.dtype.itemsize < old.dtype.itemsize:
                parameter.data = old.to(parameter.device)
                parameter.grad = None if parameter.grad is None else parameter.grad.to(old.dtype)
        self._write_packing()  # `to_empty` leaves nothing of it
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_arrangement": pairing.arrangement(self._parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_cut": set(), **state})
        pairing.restore(self._parameters, vars(self).pop("_arrangement", ()))

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        pairing.export(self._parameters, state, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        noted = metadata.get(packing.NAME, []) if "version" in metadata else None
        packing.check(self.options.formats, state.get(prefix + packing.NAME), noted, prefix)
        if packing.NAME in self._buffers:
            state.setdefault(prefix + packing.NAME, self._buffers[packing.NAME])  # older states lack it
        super()._load_from_state_dict(state, prefix, metadata, *others)
        if metadata.get("assign_to_params_buffers"):
            pairing.assigned(self._parameters, state, prefix)
        self._write_packing()

    def extra_repr(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in vars(self.spec.shape).items() if value)
        return f"{sizes}, parameters={self.num_parameters:,}, bytes={self.nbytes:,}"


def _is_trainable(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _awaits_gradient(tensor: Tensor) -> bool:
    """Whether a backward pass should reach this tensor, or its source, though a module cannot hold it."""
    if isinstance(tensor, nn.Parameter) or not torch.is_grad_enabled():
        return False
    return tensor.grad_fn is not None or (tensor.requires_grad and not compat.is_view(tensor))


def _refuse_gradient(cut: set[str], name: str, _: Tensor) -> None:
    require(
        name not in cut,
        f"{name} was given as a tensor that needs a gradient, but is no nn.Parameter, so it would get none. "
        "Call layer.requires_grad_() to train the layer's own parameters, detach() it to freeze it, "
        "or pass it to torch.ops.fused_moe in each call",
    )


def _note_packing(layer: MoE, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[packing.NAME] = packing.lines(layer.options.formats)
