"""Python lists as the int32 tensors that the attention kernels take."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def int32(numbers: Sequence[int] | Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    """Like torch.tensor, but through NumPy, which reads a list several times faster."""
    return torch.from_numpy(np.array(numbers, np.int32)).to(device)


def padded(rows: list[list[int]], device: torch.device) -> Tensor:
    """Lists of different lengths as one int32 matrix, padded on the right with 0."""
    width = max(len(row) for row in rows)
    matrix = np.zeros((len(rows), width), np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return torch.from_numpy(matrix).to(device)
