"""The Llamas of models.py in plain PyTorch, for a machine that has neither transformers nor NumPy."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

EPSILON = 1e-6
ROTARY_BASE = 10_000.0


@dataclass(frozen=True)
class Size:
    batch: int
    length: int
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int


def linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


class Layer(nn.Module):
    """Its parameters have the names that transformers gives them."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.head, self.group = size.width, size.width // size.heads, size.heads // size.key_heads
        self.input_layernorm = nn.RMSNorm(width, EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(width, EPSILON)
        outputs = {"q_proj": width, "k_proj": width // self.group, "v_proj": width // self.group, "o_proj": width}
        self.self_attn = nn.ModuleDict({name: linear(width, count) for name, count in outputs.items()})
        self.mlp = nn.ModuleDict({name: linear(width, size.hidden) for name in ("gate_proj", "up_proj")})
        self.mlp["down_proj"] = linear(size.hidden, width)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(name: str) -> Tensor:
            return self.self_attn[name](x).unflatten(-1, (-1, self.head)).transpose(1, 2)

        def rotated(y: Tensor) -> Tensor:
            first, second = y.chunk(2, -1)
            return y * cos + torch.cat([-second, first], -1) * sin

        # In float32, PyTorch's fused attention on GPUs takes no grouped queries.
        keys, values = (y.repeat_interleave(self.group, 1) for y in (rotated(heads("k_proj")), heads("v_proj")))
        mixed = nn.functional.scaled_dot_product_attention(rotated(heads("q_proj")), keys, values, is_causal=True)
        return self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attend(self.input_layernorm(x), cos, sin)
        y = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](nn.functional.silu(self.mlp["gate_proj"](y)) * self.mlp["up_proj"](y))


class Llama(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        self.embed_tokens = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, EPSILON)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        head = size.width // size.heads
        angles = torch.outer(torch.arange(size.length), ROTARY_BASE ** (-torch.arange(0, head, 2) / head)).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the mean loss of each token after the first."""
        x = self.embed_tokens(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        logits = nn.functional.linear(self.norm(x), self.embed_tokens.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def bytes_of(t: Tensor) -> bytearray:
    data = bytearray(t.nbytes)
    torch.frombuffer(data, dtype=t.dtype).copy_(t.flatten())
    return data


def write(model: Llama, tokens: Tensor, folder: Path) -> None:
    """Writes a Hugging Face folder, and tokens.npy in it."""
    size = model.size
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": size.hidden,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_heads,
        "rms_norm_eps": EPSILON,
        "rope_theta": ROTARY_BASE,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))

    entries, data = {}, bytearray()
    for name, t in model.state_dict().items():
        entries[f"model.{name}"] = {"dtype": "F32", "shape": t.shape, "data_offsets": [len(data), len(data) + t.nbytes]}
        data += bytes_of(t)
    header = json.dumps(entries).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)

    header = f"{ {'descr': '<i8', 'fortran_order': False, 'shape': tuple(tokens.shape)} }\n".encode()
    (folder / "tokens.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes_of(tokens))
