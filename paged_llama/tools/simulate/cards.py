"""The GPUs that `--gpu` knows by name."""

from dataclasses import dataclass

GIB = 2**30
MOST_GPUS = 1024


@dataclass(frozen=True)
class Card:
    memory_gib: float  # what CUDA reports, which is less than the data sheet's figure
    bandwidth: float  # in GB/s, from the data sheet
    peak: float  # in TFLOP/s, from the data sheet: in 16 bits, without sparsity

    @property
    def memory(self) -> int:
        """In bytes."""
        return round(self.memory_gib * GIB)


CARDS = {
    "t4": Card(memory_gib=14.7, bandwidth=320, peak=65),
    "l4": Card(memory_gib=22.0, bandwidth=300, peak=121),
    "rtx4090": Card(memory_gib=23.6, bandwidth=1008, peak=165),
    "l40s": Card(memory_gib=44.5, bandwidth=864, peak=362),
    "a100-40gb": Card(memory_gib=39.4, bandwidth=1555, peak=312),
    "a100-80gb": Card(memory_gib=79.2, bandwidth=2039, peak=312),
    "h100": Card(memory_gib=79.2, bandwidth=3350, peak=989),
    "h200": Card(memory_gib=139.8, bandwidth=4800, peak=989),
}
DEFAULT_CARD = "a100-40gb"  # the GPU in the PagedAttention paper
