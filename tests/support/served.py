"""Experts in each format that a serving host loads, written from the format's description, and a spy."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from tests.support import oracle
from tests.support.quantized_files import E4M3, fp8_config, to_fp8

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 32


def _fields(codes, bits, dim, order=None):
    """Pack along `dim`, with the first field in the lowest bits of an int32 unless `order` says otherwise."""
    count = 32 // bits
    fields = codes.long().movedim(dim, -1).unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (fields << bits * torch.arange(count)).sum(-1).to(torch.int32).movedim(-1, dim).contiguous()


def _integers(n, k, bits, symmetric, group=GROUP):
    codes = torch.randint(1 << bits, (n, k))
    scales = (torch.empty(n, k // group).uniform_(0.2, 1) / (2 << bits)).half()
    zeros = (
        torch.full_like(scales, 1 << bits - 1).long() if symmetric else torch.randint(1 << bits, scales.shape)
    )
    worth = (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    return codes, scales, zeros, worth


def _gptq(n, k, bits=4):
    codes, scales, zeros, worth = _integers(n, k, bits, True)
    zeros = _fields(zeros.T - 1, bits, 1)
    return {"qweight": _fields(codes.T, bits, 0), "scales": scales.T, "qzeros": zeros}, worth


def _awq(n, k):
    codes, scales, zeros, worth = _integers(n, k, 4, False)
    qweight, qzeros = (_fields(each.T, 4, 1, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}, worth


def _words(n, k, symmetric=True, group=GROUP, bits=4):
    codes, scales, zeros, worth = _integers(n, k, bits, symmetric, group)
    parts = {
        "weight_packed": _fields(codes, bits, 1),
        "weight_scale": scales,
        "weight_shape": torch.tensor([n, k]),
    }
    return parts | ({} if symmetric else {"weight_zero_point": _fields(zeros, 4, 0)}), worth


def _fp8(n, k, block=None, name="weight_scale", static=False):
    codes, scales, worth = to_fp8(torch.randn(n, k) / 8, block or (n, k))
    parts = {"weight": codes, name: scales if block else scales.reshape(())}
    return parts | ({"input_scale": torch.tensor(0.5)} if static else {}), worth


def _int8(n, k):
    codes, scales = torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n, 1) / 256
    return {"weight": codes, "weight_scale": scales}, codes * scales


def _nibbles(n, k):
    codes = torch.randint(16, (n, k))
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def mxfp4(n, k, name="weight"):
    (codes, values), powers = _nibbles(n, k), torch.randint(120, 124, (n, k // 32))
    worth = values * (2.0 ** (powers - 127)).repeat_interleave(32, 1)
    return {name: codes, "weight_scale": powers.to(torch.uint8)}, worth


def _nvfp4(n, k, modelopt):
    (codes, values), scales = _nibbles(n, k), torch.empty(n, k // 16).uniform_(8, 448).to(E4M3)
    outer = torch.empty(()).uniform_(1, 2) / 8192
    worth = values * scales.float().repeat_interleave(16, 1) * outer
    if modelopt:
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": outer, "input_scale": outer}, worth
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / outer}, worth


def _float(n, k):
    weight = (torch.randn(n, k) / 8).half()
    return {"weight": weight}, weight.float()


def _compressed(preset, format, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme

    group = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    group["weights"] |= weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "format": format}


def _gptq_config(bits):
    return {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": True, "desc_act": False}


def _modelopt(algorithm):
    settings = {"quant_algo": algorithm, "group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": []}
    return {"quant_method": "modelopt", "quantization": settings}


# Each format's `quantization_config`, and a function from (n, k) to one matrix's tensors and their worth
FORMATS = {
    "float": (lambda: None, _float),
    "fp8 blocks": (lambda: fp8_config([128, 128]), lambda n, k: _fp8(n, k, (128, 128), "weight_scale_inv")),
    "fp8 tensor": (
        lambda: fp8_config() | {"activation_scheme": "static"},
        lambda n, k: _fp8(n, k, static=True),
    ),
    "modelopt fp8": (lambda: _modelopt("FP8"), lambda n, k: _fp8(n, k, static=True)),
    "ct fp8 blocks": (
        lambda: _compressed("FP8_BLOCK", "float-quantized"),
        lambda n, k: _fp8(n, k, (128, 128)),
    ),
    "ct fp8 channel": (
        lambda: _compressed("FP8_DYNAMIC", "float-quantized"),
        lambda n, k: _fp8(n, k, (1, k)),
    ),
    "ct fp8 tensor": (lambda: _compressed("FP8", "float-quantized"), lambda n, k: _fp8(n, k, static=True)),
    "int8": (lambda: _compressed("W8A8", "int-quantized"), _int8),
    "ct int4": (lambda: _compressed("W4A16", "pack-quantized", group_size=GROUP), _words),
    "ct int4 zeros": (
        lambda: _compressed("W4A16_ASYM", "pack-quantized", group_size=GROUP),
        lambda n, k: _words(n, k, symmetric=False),
    ),
    "ct int4 channel": (
        lambda: _compressed("W4A16", "pack-quantized", strategy="channel", group_size=None),
        lambda n, k: _words(n, k, group=k),
    ),
    "ct int8": (
        lambda: _compressed("W8A16", "pack-quantized", strategy="group", group_size=GROUP),
        lambda n, k: _words(n, k, bits=8),
    ),
    "gptq": (lambda: _gptq_config(4), _gptq),
    "gptq 8 bits": (lambda: _gptq_config(8), lambda n, k: _gptq(n, k, 8)),
    "awq": (lambda: {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}, _awq),
    "ct mxfp4": (
        lambda: _compressed("MXFP4A16", "mxfp4-pack-quantized"),
        lambda n, k: mxfp4(n, k, "weight_packed"),
    ),
    "modelopt nvfp4": (lambda: _modelopt("NVFP4"), lambda n, k: _nvfp4(n, k, True)),
    "ct nvfp4": (lambda: _compressed("NVFP4A16", "nvfp4-pack-quantized"), lambda n, k: _nvfp4(n, k, False)),
}


class Experts(NamedTuple):
    tensors: dict  # as a checkpoint names them after "experts."
    worth: list  # gate, up and down, [E, N, K]

    def error(self, y, x, top_k=2, **arguments):
        """Against a float64 layer."""
        return oracle.error(
            y, oracle.layer(x, arguments.pop("router", None), *self.worth, top_k, **arguments)["y"]
        )


def draw_experts(format, experts, hidden, width):
    tensors, worth = {}, []
    for name, size in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
        drawn = [FORMATS[format][1](*size) for _ in range(experts)]
        tensors |= {
            f"{e}.{name}_proj.{part}": t for e, (parts, _) in enumerate(drawn) for part, t in parts.items()
        }
        worth.append(torch.stack([each for _, each in drawn]))
    return Experts(tensors, worth)


def held_bytes(module):
    storages = [tensor.untyped_storage() for tensor in (*module.parameters(), *module.buffers())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextmanager
def launches():
    """Yields a list that gets each launch of the kernel, as its spec and its tensors by name."""
    from fused_moe.runtime.launch import Interpreted

    seen, launch = [], Interpreted.__call__

    def spy(self, tensors, addresses):
        seen.append((self.spec, dict(zip(self.names, tensors, strict=True))))
        return launch(self, tensors, addresses)

    with mock.patch.object(Interpreted, "__call__", spy):
        yield seen


@contextmanager
def planned():
    """Yields a list that gets the token count and the layout of each call that is planned."""
    from fused_moe.runtime import plans

    seen, make = [], plans.make

    def spy(call):
        layout = [(name, t.dtype, t.shape[1:], t.stride()) for name, t in call.tensors.items()]
        seen.append((len(call.tensors["x"]), (call.options, layout)))
        return make(call)

    plans.forget()
    with mock.patch.object(plans, "make", spy):
        yield seen
