"""Writes nn/testdata/attention.safetensors, and the tiny Llamas of examples/llama/testdata.

Run it from the project's root with the Python of the models environment that install.sh makes.
"""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from layer_cases import Tensors, case, save


def padded(layer: nn.Module, x: Tensor, memory: Tensor, real: Tensor) -> Tensor:
    return layer(x, memory, memory, key_padding_mask=real == 0, need_weights=False)[0]


def additive(layer: nn.Module, x: Tensor, terms: Tensor) -> Tensor:
    return layer(x, x, x, attn_mask=terms.flatten(0, 1), need_weights=False)[0]


def hidden_rows(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True).transpose(1, 2)


def attention() -> Tensors:
    def multihead(bias: bool) -> nn.Module:
        return nn.MultiheadAttention(6, 2, bias=bias, batch_first=True)

    config = LlamaConfig(hidden_size=8, num_attention_heads=4, num_key_value_heads=2, head_dim=6)
    config._attn_implementation = "sdpa"
    rotary = modeling_llama.LlamaRotaryEmbedding(config)

    def grouped(layer: nn.Module, x: Tensor, positions: Tensor) -> Tensor:
        return layer(x, rotary(x, positions), None)[0]

    x, real = torch.randn(3, 4, 6), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0]])
    mask = torch.rand(3, 1, 4, 5) < 0.5
    mask[0], mask[1, :, 2] = False, False
    heads = [torch.randn(3, 4, 4, 3), torch.randn(3, 5, 2, 3), torch.randn(3, 5, 2, 3)]
    llama = modeling_llama.LlamaAttention(config, 0)
    return (
        case("padded", multihead(True), [x, torch.randn(3, 5, 6), real], padded)
        | case("additive", multihead(False), [x, torch.randn(3, 2, 4, 4)], additive)
        | case("hidden_rows", nn.Identity(), [*heads, mask], hidden_rows)
        | case("grouped", llama, [torch.randn(3, 5, 8), torch.randint(20, (3, 5))], grouped)
    )


def llama(folder: Path, dtype: torch.dtype, shard: str, **settings: object) -> None:
    """Saves a model and some tokens, with its logits for those and its losses in eight steps."""
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    tokens = torch.randint(24, (5, 13))
    np.save(folder / "tokens.npy", tokens.numpy())
    expected = {"logits": model(tokens[:1]).logits.detach()}
    adam, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for batch in (tokens.split(3) * 4)[:8]:
        adam.zero_grad()
        losses.append(model(batch, labels=batch).loss)
        losses[-1].backward()
        adam.step()
    save(expected | {"losses": torch.stack(losses)}, folder.with_suffix(".safetensors"))


def as_transformers_4(path: Path) -> None:
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": config.pop("dtype")}
    path.write_text(json.dumps(config | {"transformers_version": "4.45.0"}, indent=2) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    save(attention(), Path("nn/testdata/attention.safetensors"))
    llamas = Path("examples/llama/testdata")
    llama(llamas / "tied", torch.float32, "1GB", num_key_value_heads=2, tie_word_embeddings=True, pad_token_id=3)
    stretch = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    rope = {"rope_type": "llama3", "rope_theta": 50.0, **stretch}
    biases = {"attention_bias": True, "mlp_bias": True}
    llama(llamas / "stretched", torch.bfloat16, "8KB", head_dim=10, rope_parameters=rope, **biases)
    as_transformers_4(llamas / "stretched/config.json")
