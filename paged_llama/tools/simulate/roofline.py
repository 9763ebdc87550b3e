"""How long a step would take on a GPU, by the roofline model.

Reading memory and doing arithmetic overlap, so a step takes the longer of the two. Kernel launches,
the scheduler and traffic between GPUs are left out, so a real step is slower.
"""

from typing import NamedTuple

from paged_llama import paged
from paged_llama.model.checkpoint import parameters
from paged_llama.model.config import Config


class Load(NamedTuple):
    """What one step asks of the model."""

    sequences: int
    new_tokens: int
    cached_tokens: int  # tokens whose keys and values attention reads, the new ones included
    pairs: int  # (query, key) pairs that attention scores


def pairs(computed: int, new: int) -> int:
    """The (query, key) pairs for `new` tokens that follow `computed` tokens.

    New token i, counted from 1, attends to computed + i tokens. This is the sum over all i.
    """
    return new * computed + new * (new + 1) // 2


def prefill_load(computed: int, new: int) -> Load:
    """The load of a step that computes `new` tokens of a single prompt."""
    return Load(
        sequences=1, new_tokens=new, cached_tokens=computed + new, pairs=pairs(computed, new)
    )


def decode_load(sequences: int, cached_tokens: int) -> Load:
    """The load of a step that decodes one token for each sequence. `cached_tokens` is the total."""
    return Load(sequences, new_tokens=sequences, cached_tokens=cached_tokens, pairs=cached_tokens)


def load_of(work: paged.Work) -> Load:
    """The load of a step that the paged script's scheduler has chosen."""
    new_tokens = 0
    cached_tokens = 0
    total_pairs = 0
    for seq, count in work:
        length = seq.num_computed + count
        new_tokens += count
        cached_tokens += length
        # For one new token, the pairs equal the length. Avoiding the call speeds up long runs.
        total_pairs += length if count == 1 else pairs(seq.num_computed, count)
    return Load(len(work), new_tokens, cached_tokens, total_pairs)


class Roofline:
    def __init__(
        self,
        config: Config,
        bytes_per_weight: float,
        bytes_per_token: int,
        bandwidth: float,
        peak: float,
    ) -> None:
        """`bandwidth` is in bytes per second, and `peak` in operations per second."""
        self.bytes_per_token = bytes_per_token
        self.bandwidth = bandwidth
        self.peak = peak

        # The embedding is only looked up, so it counts neither as reading nor as arithmetic.
        self.output_weights = config.vocab * config.dim  # in the layer that makes the logits
        embedding_weights = 0 if config.tied else self.output_weights
        self.layer_weights = parameters(config) - self.output_weights - embedding_weights
        self.weight_bytes = (self.layer_weights + self.output_weights) * bytes_per_weight
        # In every head, a pair costs one dot product for its score and one to weigh its value.
        self.products_per_pair = 2 * config.layers * config.heads * config.head_dim

    def reading_seconds(self, load: Load) -> float:
        """The weights are read once, however many sequences there are."""
        return (self.weight_bytes + load.cached_tokens * self.bytes_per_token) / self.bandwidth

    def arithmetic_seconds(self, load: Load) -> float:
        """Each product is two operations: a multiplication and an addition."""
        in_layers = load.new_tokens * self.layer_weights
        in_output = load.sequences * self.output_weights  # only a sequence's last token gets logits
        in_attention = load.pairs * self.products_per_pair
        return 2 * (in_layers + in_output + in_attention) / self.peak

    def seconds(self, load: Load) -> float:
        return max(self.reading_seconds(load), self.arithmetic_seconds(load))
