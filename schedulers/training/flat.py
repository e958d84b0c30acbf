"""A model's parameters as one vector, which is what travels."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


def trainable(model: nn.Module) -> list[Tensor]:
    """Tied weights count once."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def running_statistics(model: nn.Module) -> list[Tensor]:
    """Batch norm's, and its kin's. Other buffers, such as masks, may not survive an average."""
    return [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]


def flatten(tensors: Sequence[Tensor], device: torch.device | str | None = None) -> Tensor:
    """A copy, in float32 or wider, on `device` or else beside the first tensor."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
    size = sum(tensor.numel() for tensor in tensors)
    return flatten_into(torch.empty(size, dtype=dtype, device=device or tensors[0].device), tensors)


def flatten_into(vector: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """For every step's work: touching fresh memory of a model's size costs more than the copy."""
    for part, tensor in zip(vector.split([tensor.numel() for tensor in tensors]), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor.detach())
    return vector


def unflatten_into(vector: Tensor, tensors: Sequence[Tensor]) -> None:
    """Each tensor keeps its storage, type and device."""
    for part, tensor in zip(vector.split([tensor.numel() for tensor in tensors]), tensors, strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each parameter's own `.grad`, made zero where it had none, to flatten or to write into."""
    found = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        found.append(parameter.grad)
    return found
