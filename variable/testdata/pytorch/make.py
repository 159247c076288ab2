"""Writes the files beside it, and checks that PyTorch loads them strictly."""

from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file, load_model, save_file, save_model

HERE = Path(__file__).parent


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Linear(2, 2)
        self.head = self.embed
        self.norm = torch.nn.BatchNorm1d(2)
        self.scale = torch.nn.Parameter(torch.tensor(3.0))
        with torch.no_grad():
            self.embed.weight.copy_(torch.tensor([[1, 2], [3, 4]]))
            self.embed.bias.zero_()
            self.norm.running_mean.fill_(5)
            self.norm.num_batches_tracked.fill_(7)


def save_loadable(name: str, tensors: dict[str, torch.Tensor]) -> None:
    save_file(tensors, HERE / f"{name}.safetensors")
    Model().load_state_dict(load_file(HERE / f"{name}.safetensors"), strict=True)


def main() -> None:
    copies = {name: value.clone() for name, value in Model().state_dict().items()}
    save_loadable("copies", copies)
    for dtype in ("bfloat16", "int16", "float8_e4m3fn"):
        save_loadable(dtype, {name: value.to(getattr(torch, dtype)) for name, value in copies.items()})
    old = copies | {"scale": copies["scale"].reshape(1)}
    del old["norm.num_batches_tracked"]
    save_loadable("old", old)

    save_model(Model(), str(HERE / "tied.safetensors"))
    load_model(Model(), HERE / "tied.safetensors", strict=True)
    (HERE / "sharded").mkdir(exist_ok=True)
    save_torch_state_dict(Model().state_dict(), HERE / "sharded", max_shard_size=32)

    every_byte = torch.arange(256, dtype=torch.uint8)
    foreign = {
        "complex": torch.ones(1, dtype=torch.complex64),
        "four bits": every_byte[:2].clone().view(torch.float4_e2m1fn_x2),
    }
    for dtype in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"):
        foreign[dtype] = every_byte.clone().view(getattr(torch, f"float8_{dtype}"))
        foreign[f"{dtype} widened"] = foreign[dtype].float()
    save_file(foreign, HERE / "foreign.safetensors")


if __name__ == "__main__":
    main()
