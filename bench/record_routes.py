"""Record the experts that a transformers model chooses on some texts, for `fused-moe bench --routing`."""

import argparse
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from fused_moe.core.files import local_path, replacing


@torch.no_grad()
def record(model: nn.Module, tokens: Tensor) -> Tensor:
    """[layers, tokens, top_k]: the ids that each block hands to its `experts` module."""
    routes: list[Tensor] = []

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        routes.extend(ids.view(tokens.numel(), -1).cpu() for ids in tensors if not ids.is_floating_point())

    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    handles = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in experts]
    try:
        model(tokens)
    finally:
        for handle in handles:
            handle.remove()
    if not routes:
        raise ValueError("the model has no `experts` module that is called with expert ids")
    return torch.stack(routes).to(torch.int16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("texts", nargs="+", type=local_path, metavar="TEXT", help="UTF-8 files")
    parser.add_argument("--out", type=local_path, required=True, help="a new safetensors file")
    parser.add_argument("--tokens", type=int, default=512, help="taken from each text (default: 512)")
    arguments = parser.parse_args()
    if arguments.out.exists() or not arguments.out.parent.is_dir():
        parser.error(f"--out must be a new file in a folder that exists; got {arguments.out}")
    if arguments.tokens < 1:
        parser.error("--tokens must be positive")
    texts = {}
    for path in arguments.texts:
        try:
            texts[f"{len(texts):03}-{path.name}"] = text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            parser.error(f"cannot read {path}: {error}")
        if not text.strip():
            parser.error(f"{path} is empty")

    from transformers import AutoModel, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    routes = {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
        model = AutoModel.from_pretrained(arguments.model, use_safetensors=True, trust_remote_code=False)
        for name, text in texts.items():
            tokens = tokenizer(text, truncation=True, max_length=arguments.tokens, return_tensors="pt")
            routes[name] = record(model.to(device), tokens.input_ids.to(device))
            print(f"{name}: {list(routes[name].shape)}")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with replacing(arguments.out) as draft:
        save_file(routes, draft)


if __name__ == "__main__":
    main()
