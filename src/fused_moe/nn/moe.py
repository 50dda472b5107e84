"""`MoE`: a layer's tensors and options as an ordinary `nn.Module`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fused_moe.checks import require, require_choice
from fused_moe.core.call import Call, Matrix, example_call, inputs_of
from fused_moe.core.options import CONTROLS, KEYWORDS, Activation, Options
from fused_moe.core.origin import Origin
from fused_moe.nn import attributes, initialization, packing
from fused_moe.nn.balance import count_routes
from fused_moe.nn.lora import Adaptable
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
        require(not (shared_width and "shared" in options), "pass shared_width or shared, not both")
        weightless = {name: options.get(name, 0) for name in ("identity_experts", "null_experts")}
        sizes = hidden, width, experts, Options(top_k, **weightless).weightless, shared_width
        new = initialization.new_tensors(*sizes, gated, device, dtype)
        if shared_width:
            options["shared"] = Shared(new.get("shared_gate"), new["shared_up"], new["shared_down"])
        return cls(new["router"], new.get("gate"), new["up"], new["down"], top_k, **options)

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

    def __setattr__(self, name: str, value: Any) -> None:
        attributes.check_assignment(self, name, value, type(self).forward is not MoE.forward)
        super().__setattr__(name, value)

    def set_controls(self, **controls: Any) -> Self:
        """Change some of the routing controls in place. They have the names of their keywords."""
        for name in controls:
            require_choice("a routing control", name, CONTROLS)
        options = replace(self.options, **controls)
        example_call(options, self.tensors, 0, self.dtype).describe()
        self._options = options
        return self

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
        mapped, valid = tensors.get("expert_map"), tensors.get("valid")
        rows = len(tensors["up"] if mapped is None else mapped) + self._options.weightless
        real = None if valid is None else torch.arange(len(ids), device=ids.device) < valid
        results["counts"] = count_routes(ids, rows, real)[0]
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

    def extra_repr(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in vars(self.spec.shape).items() if value)
        return f"{sizes}, parameters={self.num_parameters:,}, bytes={self.nbytes:,}"
