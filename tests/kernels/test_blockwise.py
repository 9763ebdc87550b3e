import pytest
from support import greedy, pretend, tokens
from support.attention_cases import CASES

from paged_llama.kernels import blockwise


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.first_block])
def test_it_matches_float64_attention(name):
    CASES[name].check(blockwise.attention)


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_the_scripts_give_transformers_tokens(decode, tiny, script):
    prompts = [tokens(32) + tokens(count) for count in (1, 20)]
    flags = ["--max-batch-tokens", 20, "--num-blocks", 5] if script == "paged" else []
    with pretend.junk_in_new_caches():
        result = decode(script, prompts, 18, "--attention", "blockwise", *flags)
    assert result.answers == [[greedy(tiny, prompt, 18)] for prompt in prompts]
    assert script == "naive" or result.stats["cached_prompt_tokens"] == 32
