from dataclasses import replace

import pytest
import torch
from support import outside_model, tokens

from paged_llama import paged
from paged_llama.extras import int8
from paged_llama.options import Options
from paged_llama.request import Request
from paged_llama.run import prepare


def prepared(model, **options):
    return int8.adapt(prepare(Options(model=model, device="cpu", **options), with_prompts=False))


def test_rounding_is_off_by_at_most_half_a_step():
    x = torch.cat([torch.randn(50, 64, generator=torch.manual_seed(0)) * 9, torch.zeros(1, 64)])
    stored, scale = int8.quantize(x)
    assert stored.dtype == torch.int8
    assert ((stored * scale - x).abs() <= x.abs().amax(-1, keepdim=True) / 253.9).all()


def test_real_storage_holds_over_three_and_a_half_times_the_tokens():
    options = Options(device="cpu", kv_memory=30_000_000)
    plain = prepare(options, with_prompts=False)
    cache = int8.Int8Cache(int8.adapt(plain))
    assert cache.keys.nbytes + cache.values.nbytes + cache.scales.nbytes <= 30_000_000
    assert cache.keys.shape[1] >= 3.5 * plain.num_blocks


@pytest.mark.parametrize("block_size", [5, 16, 32])
def test_kernel_equals_the_plain_form_and_is_near_float32(tiny, block_size):
    logits = []
    for kernel in ("cpu", "torch"):
        run = prepared(tiny, attention=kernel, num_blocks=20, block_size=block_size)
        run = replace(run, requests=[Request(tokens(41), 1), Request(tokens(7), 1)])
        cache = int8.Int8Cache(run)
        cache.scales.fill_(torch.nan)
        logits.append(cache.compute(paged.start(run, cache).schedule()))
    torch.testing.assert_close(*logits, atol=5e-3, rtol=0)
    exact = outside_model(tiny)(torch.tensor([tokens(41)])).logits[0, -1]
    assert 1e-4 < (logits[0][0] - exact).abs().max() < 0.3


def test_sharing_and_copy_on_write_change_nothing(decode):
    prompts, flags = [tokens(40), tokens(40)], ["--samples", 3, "--temperature", 1]
    shared = decode("int8", prompts, 10, *flags)
    assert shared.stats["cached_prompt_tokens"] == 32 and shared.stats["copied_blocks"] == 4
    apart = decode("int8", prompts, 10, *flags, "--no-prefix-cache", "--max-running", 1)
    assert apart.stats["copied_blocks"] == 0 and shared.answers == apart.answers


def test_num_blocks_is_the_pools_size(decode):
    config = decode("int8", [tokens(3)], 1, "--num-blocks", 7).json["config"]
    assert (config["num_blocks"], config["kv_bytes_per_token"]) == (7, 2 * 2 * 2 * (16 + 4))
