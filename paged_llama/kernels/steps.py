"""The torch settings under which every decoding step runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from paged_llama.kernels.cpu import threads


@contextmanager
def stepping() -> Iterator[None]:
    """Turn autograd off, and use no more threads than there are idle cores.

    Autograd's bookkeeping would take about a seventh of a small step's time.
    """
    with torch.inference_mode(), threads.fitted():
        yield
