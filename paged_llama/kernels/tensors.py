"""Python lists as the int32 tensors that the attention kernels take."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def int32(numbers: Sequence[int] | Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    """By way of NumPy, which reads a list several times faster than torch.tensor does."""
    return torch.from_numpy(np.array(numbers, np.int32)).to(device)


def padded(rows: list[list[int]], device: torch.device) -> Tensor:
    """Lists of different lengths as one int32 matrix, filled up with 0."""
    matrix = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return torch.from_numpy(matrix).to(device)
