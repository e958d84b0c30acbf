"""The built-in task: a small transformer learns a text, byte by byte."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stallscope.core.errors import InputError

from .config import SYMBOLS, Model

_VALIDATION_SHARE = 10  # the last tenth
_VALIDATION_WINDOWS = 512


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


class Transformer(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, shape.width)
        self.places = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))
        nn.init.normal_(self.symbols.weight, std=0.02)
        blocks = (_Block(shape.width, shape.heads) for _ in range(shape.layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(shape.width), nn.Linear(shape.width, SYMBOLS))

    def forward(self, symbols: Tensor) -> Tensor:
        logits: Tensor = self.body(self.symbols(symbols) + self.places[: symbols.shape[1]])
        return logits


class TextTask:
    """Every shard draws its own windows from the whole training text, so a node that is away costs no part of it."""

    def __init__(self, path: str | Path, shape: Model, device: torch.device, seed: int = 0) -> None:
        try:
            if (size := os.path.getsize(path)) < (least := _VALIDATION_SHARE * (shape.context + 1)):
                raise InputError(f"{path} has {size} bytes, and a context of {shape.context} takes at least {least}")
            self._text = np.memmap(path, np.uint8, "r")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        self._shape, self._device, self._seed = shape, device, seed
        self._training_bytes = size - size // _VALIDATION_SHARE
        self.model: nn.Module = Transformer(shape).to(device)

    def loss(self, shard: int, shards: int, index: int) -> Tensor:
        random = np.random.default_rng([self._seed, shard, index])
        return self._loss_at(random.integers(self._training_bytes - self._shape.context, size=self._shape.batch))

    def validation_loss(self) -> float:
        last = len(self._text) - self._shape.context - 1
        count = min(_VALIDATION_WINDOWS, (last - self._training_bytes) // self._shape.context + 1)
        starts = np.linspace(self._training_bytes, last, count).astype(np.int64)
        batches = np.array_split(starts, -(-count // self._shape.batch))
        return sum(self._loss_at(batch).item() * len(batch) for batch in batches) / count

    def _loss_at(self, starts: np.ndarray) -> Tensor:
        windows = self._text[starts[:, None] + np.arange(self._shape.context + 1)]
        symbols = torch.from_numpy(windows.astype(np.int64)).to(self._device)
        return functional.cross_entropy(self.model(symbols[:, :-1]).flatten(0, 1), symbols[:, 1:].flatten())
