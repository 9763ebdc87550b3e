"""For each lab, each stage's checks in the order in which they run."""

from paged_llama.tools.lab.checks import addresses, attention, kernel, pool, scheduling

CHECKS = {
    "paged": [
        addresses.BLOCKS_NEEDED,
        pool.ALLOCATE_AND_RELEASE,
        addresses.TRANSLATION,
        attention.THROUGH_THE_TABLE,
        scheduling.PREEMPTION,
        pool.COPY_ON_WRITE + scheduling.SAMPLES,
        pool.PREFIX_CACHE + scheduling.PREFIX_CACHE,
    ],
    "kernel": [
        kernel.ONE_BLOCK,
        kernel.SEVERAL_BLOCKS,
        kernel.CAUSAL_AND_PART_FILLED,
        kernel.GROUPED_QUERIES,
    ],
}
