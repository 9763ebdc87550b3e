"""The choices for `--preset`: two setups that others have measured, with their figures."""

from dataclasses import dataclass, field

# Paging's highest request rate divided by another policy's, as a range: policy -> (least, most).
RateRatios = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Preset:
    title: str
    model: str  # a name in shapes.BUILT_IN
    card: str  # a name in cards.CARDS
    kv_memory: int  # in bytes
    # The remaining fields describe the published experiment, for comparison with our results.
    source: str
    block_size: int  # in the published experiment
    published: dict[str, dict[str, float]]  # policy -> field of meter.Usage -> value
    mean_answer: int | None = None  # the published requests' mean answer length, in tokens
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
