"""The settings under which every step runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from paged_llama.kernels.cpu import threads


@contextmanager
def stepping() -> Iterator[None]:
    """No autograd, which saves a seventh of a small step, and one thread for each idle core."""
    with torch.inference_mode(), threads.fitted():
        yield
