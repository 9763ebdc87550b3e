"""Two set-ups that others have measured, with the figures that they published."""

from dataclasses import dataclass, field

# How many times a policy's request rate paging sustained: policy -> (least, most).
RateRatios = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Preset:
    title: str
    model: str  # a name in shapes.BUILT_IN
    card: str  # a name in cards.CARDS
    kv_memory: int
    # The rest is printed beside the simulation's results, and has no effect on them.
    source: str
    block_size: int  # the one that the source used
    published: dict[str, dict[str, float]]  # policy -> field of meter.Usage -> value
    mean_answer: int | None = None  # in tokens, in the source's requests
    rate_ratios: RateRatios = field(default_factory=dict)


PRESETS = {
    "opt-13b": Preset(
        title="OPT-13B with 12 GiB of KV cache",
        model="opt-13b",
        card="a100-40gb",
        kv_memory=12 * 2**30,
        source="Kwon et al., SOSP 2023, Figures 2 (shares) and 13 (batch)",
        block_size=16,
        published={
            "max": {
                "mean_running": 7.00,
                "token_fraction": 0.204,
                "reserved_fraction": 0.133,
                "never_used_fraction": 0.573,
                "external_fraction": 0.089,
            },
            "pow2": {"mean_running": 9.81, "token_fraction": 0.268},
            "oracle": {"mean_running": 13.62, "token_fraction": 0.382},
            "paged": {"mean_running": 30.42, "token_fraction": 0.963},
        },
        mean_answer=338,
        rate_ratios={"max": (2.7, 8.0), "oracle": (1.7, 2.7)},
    ),
    "llama3-8b-24gb": Preset(
        title="Llama 3 8B on a 24 GB GPU, with 8 GB of KV cache",
        model="llama3-8b",
        card="rtx4090",
        kv_memory=8 * 10**9,
        source="tspeterkim/paged-attention-minimal, requests run at once",
        block_size=256,
        published={"max": {"mean_running": 7}, "paged": {"mean_running": 49}},
    ),
}
