"""Trace one call of the kernel on cold weights for each shape and token count, for Perfetto."""

import argparse
import re
import sys

import torch

import fused_moe
from fused_moe import timeline
from fused_moe.bench.precompile import in_parallel
from fused_moe.bench.workload import Workload, require_room
from fused_moe.cli.arguments import add_shape_arguments, shapes_from
from fused_moe.core.files import local_path
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry


def trace(shape: Shape, tokens: int, device: torch.device, most: int) -> timeline.Timeline:
    workload = Workload(shape, device, tokens, most)
    batch = workload.batch(tokens, most=most)
    calls = batch.calls(workload.layers)
    with fused_moe.backend("triton"):
        with timeline.record():  # the rest of a round loads the kernel and turns the cache over
            for call in calls[1:]:
                call()
        with timeline.record() as recorded:
            y = calls[0]()
    batch.judge([y])
    return recorded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_arguments(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1], metavar="N")
    parser.add_argument("--out", type=local_path, required=True, metavar="FOLDER")
    arguments = parser.parse_args()
    device = torch.device("cpu" if registry.interpreting() else "cuda")
    try:
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError("tracing needs a CUDA GPU, or TRITON_INTERPRET=1")
        shapes = shapes_from(arguments)
        for shape in shapes.values():
            for tokens in arguments.tokens:
                require_room(shape, tokens, device)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    failed = False
    for label, shape in shapes.items():
        jobs = {tokens: (trace, shape, tokens, device, 1) for tokens in arguments.tokens}
        failures = in_parallel(jobs, shape, max(jobs), device)  # compiles them side by side
        failed |= bool(failures)
        for tokens in jobs:
            print(f"{label}, {tokens} tokens, on {device}")
            if tokens in failures:
                print(f"FAILED: {failures[tokens]}", flush=True)
                continue
            recorded = trace(shape, tokens, device, 32 if device.type == "cuda" else 1)
            recorded.save(arguments.out / re.sub(r"[^\w.-]", "_", f"{label}-{tokens}.json"))
            print(recorded.summary(), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
