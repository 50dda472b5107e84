"""One MoE layer over several processes: NCCL with a GPU for each, and gloo on CPUs otherwise.

torchrun --nproc-per-node 2 examples/expert_parallel.py
torchrun --nproc-per-node 4 examples/expert_parallel.py --model MODEL --layer 12 --placement FILE --index 12
"""

import argparse
import os

import torch
import torch.distributed as dist

import fused_moe


def random_layer(device: torch.device) -> fused_moe.MoE:
    generator = torch.Generator().manual_seed(0)  # every rank must make the same layer

    def weights(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device, torch.bfloat16)

    E, H, W, K = 16, 256, 128, 4
    return fused_moe.MoE(weights(E, H), weights(E, W, H), weights(E, W, H), weights(E, H, W), K)


def decode_step(layer: fused_moe.ExpertParallel, x: torch.Tensor, max_tokens: int) -> torch.Tensor:
    """The form with fixed buffers: from a CUDA graph where there is a GPU."""
    y = layer(x, max_tokens=max_tokens)  # compiles the kernels, which a capture cannot
    if x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x, max_tokens=max_tokens)
        graph.replay()
        torch.cuda.synchronize()
    return y


def run(arguments: argparse.Namespace, device: torch.device) -> None:
    where = {"placement": arguments.placement, "index": arguments.index}
    if arguments.model:
        layer = fused_moe.ExpertParallel.load(arguments.model, arguments.layer, device=device, **where)
        whole = fused_moe.load(arguments.model, arguments.layer, device=device)  # only to compare with
    else:
        whole = random_layer(device)
        layer = fused_moe.ExpertParallel(whole, **where)

    rank = dist.get_rank()
    torch.manual_seed(rank)
    x = torch.randn(50 * (rank + 1), whole.spec.shape.hidden).to(device, whole.dtype)
    y, expected = layer(x), whole(x)
    sent = layer.traffic.sent
    step = decode_step(layer, x[:3], max_tokens=4)
    errors = [(each - expected[: len(each)]).norm() / expected[: len(each)].norm() for each in (y, step)]
    share = layer.local.nbytes / whole.nbytes
    print(
        f"rank {rank} holds {share:.0%} of the layer and sent its {len(x)} tokens as {list(sent)}; "
        f"error {errors[0]:.1e}, and {errors[1]:.1e} with fixed buffers\n",
        end="",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="whatever fused_moe.load reads; by default a random layer")
    parser.add_argument("--layer", type=int, help="the model's layer")
    parser.add_argument("--placement", help="a file of `fused-moe place`")
    parser.add_argument("--index", type=int, help="that file's layer")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    with torch.inference_mode():
        run(arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
