"""llama3-minimal.py: alone in a folder, and against transformers and the paged script."""

import contextlib
import importlib
import io
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    TEMPLATE,
    Result,
    assert_one_message,
    command,
    edit_json,
    flash_stand_in,
    greedy,
    pretend,
    process,
    save_tiny_llama,
    tokens,
)
from support.attention_cases import CASES, Case

from paged_llama.options import SMALL_MODEL

minimal = importlib.import_module("llama3-minimal")
WITHOUT_US = """
import runpy, sys
sys.modules.update(dict.fromkeys(["paged_llama", "numba"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
SCALED = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED |= {"original_max_position_embeddings": 64, "rope_theta": 5e5}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    for name, value in {"DEVICE": "cpu", "DTYPE": torch.float32, "HAS_FLASH": False}.items():
        monkeypatch.setattr(minimal, name, value)


@pytest.fixture
def copy(tiny, tmp_path):
    """A copy of the tiny Llama to alter."""
    return shutil.copytree(tiny, tmp_path / "model")


def run(model, *flags):
    """The script's `main` in this process. Like a notebook's, this stdout is no file."""
    argv = ["minimal", "--model", model, "--max-new-tokens", 8, "--kv-gb", 0.005, *flags]
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", list(map(str, argv))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            status = minimal.main()
        except SystemExit as ended:  # with a message, which Python would print
            print(ended.code, file=sys.stderr)
            status = 1
    return Result(status, out.getvalue(), err.getvalue())


def answer(name, prompts, new, blocks, size, stop=()):
    model, _ = minimal.load(str(name))
    seqs = [minimal.Sequence("", prompt, new) for prompt in prompts]
    scheduler = minimal.Scheduler(minimal.BlockPool(blocks, size), seqs)
    cache = minimal.KVCache(model, blocks, size)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    with mock.patch.object(torch.nn.Module, "__call__", None):  # transformers runs nothing
        assert set(minimal.decode(model, scheduler, cache, set(stop))) == set(seqs)
    assert sorted(scheduler.blocks.free) == list(range(blocks))
    return [seq.tokens[len(seq.prompt) :] for seq in seqs], scheduler.stats


def assert_answers_like_paged(folder, *flags):
    """The same tokens in and out. The paged script reads the files with a loader of its own."""
    flags = flags or (1, "--prompt", " Hi a")
    with mock.patch.object(minimal, "Scheduler", wraps=minimal.Scheduler) as scheduler:
        result = run(folder, *flags)
    assert result.status == 0, result.err
    seqs = scheduler.call_args.args[1]
    fixed = "--max-new-tokens", 8, "--kv-memory", "5MB", "--device", "cpu", "--json"
    paged = command("paged", *flags, "--model", folder, *fixed)
    assert [[seq.tokens[len(seq.prompt) :]] for seq in seqs] == paged.answers
    assert [seq.prompt for seq in seqs] == [r["prompt_token_ids"] for r in paged.json["requests"]]
    return seqs


# ---- The decoder


@pytest.mark.parametrize(("blocks", "size"), [(99, 16), (4, 16), (61, 1), (2, 1024)])
def test_its_tokens_are_transformers(tiny, blocks, size):
    prompts = [tokens(count) for count in (15, 16, 17, 40, 1)]
    answers, stats = answer(tiny, prompts, 20, blocks, size)
    assert answers == [greedy(tiny, prompt, 20) for prompt in prompts]
    assert bool(stats.preemptions) == (blocks * size < 100)


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_llama_3_2_with_scaled_rope_tied_weights_and_shards(tmp_path, spelling):
    name = save_tiny_llama(tmp_path, shard="99kB", rope_parameters=SCALED, tie_word_embeddings=True)
    right = greedy(name, tokens(300), 12)
    edit_json(tmp_path / "config.json", **{"rope_parameters": ..., spelling: SCALED})
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert answer(name, [tokens(300)], 12, 20, 16)[0] == [right]
    assert_answers_like_paged(name)


def test_a_stop_token_ends_an_answer(tiny):
    right = greedy(tiny, tokens(9), 9)
    assert answer(tiny, [tokens(9)], 9, 9, 4, stop=right[3:4])[0] == [right[:4]]


def test_a_long_prompt_is_scored_a_part_at_a_time(tiny):
    queries = []

    def softmax(scores, axis):
        queries.append(scores.shape[1])
        return torch.softmax(scores, axis)

    with mock.patch.object(torch.Tensor, "softmax", softmax):
        assert answer(tiny, [tokens(900)], 2, 60, 16)[0] == [greedy(tiny, tokens(900), 2)]
    assert max(queries) == 128


def test_many_requests_do_not_start_in_one_step():
    seqs = [minimal.Sequence("", tokens(100), 1) for _ in range(500)]
    scheduler = minimal.Scheduler(minimal.BlockPool(5000, 16), seqs)
    assert len(scheduler.schedule()) == 11  # the first to pass 1,024 tokens


def test_a_block_in_two_tables_is_set_aside_once():
    first, second = (minimal.Sequence("", tokens(6), 1) for _ in range(2))
    pool = minimal.BlockPool(9, 4)
    pool.allocate(first)
    second.block_table = first.block_table[:1]
    scheduler = minimal.Scheduler(pool, [first, second])
    scheduler.schedule()
    assert (scheduler.stats.held_slots, scheduler.stats.empty_slots) == (12, 4)


@pytest.mark.parametrize(
    ("name", "path"), [("mixed batch", "unpacked"), ("decodes only", "packed")]
)
def test_its_flash_call_is_one_that_the_kernel_gets_right(monkeypatch, name, path):
    pretend.install_varlen(monkeypatch)
    varlen_attn = torch.nn.attention.varlen.varlen_attn
    monkeypatch.setattr(minimal, "varlen_attn", varlen_attn, raising=False)
    flash_stand_in.calls.clear()

    def kernel(q, k_pool, v_pool, tables, q_starts, k_starts):
        batch = SimpleNamespace(block_tables=tables, cu_seqlens_q=q_starts, cu_seqlens_k=k_starts)
        batch.q_lens, batch.k_lens = q_starts.diff().tolist(), k_starts.diff().tolist()
        with mock.patch.object(torch, "tensor", None):  # on a GPU, a wait in every layer
            return minimal.flash_attention(q, k_pool, v_pool, batch)

    Case(CASES[name].lengths, block_size=256, dtype=torch.bfloat16).check(kernel)
    assert flash_stand_in.calls[path] == 1


# ---- A model's files


def test_padding_and_truncation_saved_with_the_tokenizer_are_ignored(copy):
    tokenizer = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.enable_padding(pad_id=256, pad_token="<|endoftext|>")
    tokenizer.enable_truncation(5)
    tokenizer.save(str(copy / "tokenizer.json"))
    short, long = assert_answers_like_paged(copy, 2, "--prompt", "Hi", "--prompt", "Hello")
    assert len(short.prompt) + 3 == len(long.prompt) > 5


def test_a_token_stored_as_an_object(copy):
    start = {"__type": "AddedToken", "content": "<|endoftext|>", "special": True}
    template = "{{ bos_token }}" + TEMPLATE
    edit_json(copy / "tokenizer_config.json", bos_token=start, chat_template=template)
    assert assert_answers_like_paged(copy)[0].prompt[:2] == [256, 257]


@pytest.mark.parametrize(
    ("config", "generation", "named", "right"),
    [
        (256, 256, "<|unused|>", {256, 258, 259}),  # 258 is <|im_end|>
        (5, [7, 9], None, {5, 7, 9, 258}),
        (None, None, None, {258}),
    ],
)
def test_an_end_token_counts_wherever_it_is_named(copy, config, generation, named, right):
    edit_json(copy / "config.json", eos_token_id=config)
    edit_json(copy / "generation_config.json", eos_token_id=generation)
    edit_json(copy / "tokenizer_config.json", eos_token=named)
    assert minimal.find_stop_tokens(*minimal.load(str(copy))) == right


@pytest.mark.parametrize(
    "template",
    [
        "{% if tools is not none %}Tools!{% endif %}" + TEMPLATE,
        [{"name": "tool_use", "template": "Tools!"}, {"name": "default", "template": TEMPLATE}],
        ...,
    ],
    ids=["tools", "named", "none"],
)
def test_templates(copy, template):
    edit_json(copy / "tokenizer_config.json", chat_template=template)
    assert_answers_like_paged(copy, 1, "--prompt", "Stop <|im_end|> here")


def test_a_llama_2_tokenizer_adds_no_space_after_a_control_token(tmp_path):
    save_tiny_llama(tmp_path, vocab_size=264)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    steps = tokenizers.normalizers
    inner.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    inner.add_special_tokens(pieces[:3])
    inner.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": "<s>{{messages[0].content}}"}
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert assert_answers_like_paged(tmp_path, 1, "--prompt", "a")[0].prompt == [1, vocab["a"]]


def test_a_config_that_leaves_out_what_has_a_default(tmp_path):
    save_tiny_llama(tmp_path, num_key_value_heads=4)
    left_out = dict.fromkeys(["num_key_value_heads", "rope_parameters", "head_dim"], ...)
    edit_json(tmp_path / "config.json", eos_token_id=None, **left_out)
    assert_answers_like_paged(tmp_path)


def test_a_missing_weight_or_tokenizer_is_not_made_up(copy):
    weights = load_file(copy / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, copy / "other", {"format": "pt"})
    (copy / "other").replace(copy / "model.safetensors")
    assert_one_message(run(copy), 1, "lack lm_head.weight")
    (copy / "tokenizer.json").unlink()
    assert_one_message(run(copy), 1, "tokenizer.json")


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "qwen2"},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ],
)
def test_a_model_that_forward_would_get_wrong_is_refused(copy, change):
    edit_json(copy / "config.json", **change)
    assert_one_message(run(copy), 1, "plain Llama 3")


def test_metas_format_and_a_mistyped_folder(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    for folder in tmp_path, tmp_path / "typo":
        assert_one_message(run(folder), 1, "not a folder with a config.json")


def test_it_fetches_no_code(tiny):
    with mock.patch.object(minimal.Model, "set_use_kernels") as spy:
        minimal.load(tiny)
    assert spy.call_args.args[0] is False


class Hub(BaseHTTPRequestHandler):
    """Has no models. For a/down, it closes the connection without an answer."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        if "a/down" not in self.path:
            self.send_response(401)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
            self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The paths that were asked of a Hugging Face on this machine, given an empty cache."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers an address
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
        yield server.asked
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a/gated", "gated repo"), ("a/typo", "not a valid model"), ("a/down", "couldn't connect")],
)
def test_a_model_that_cannot_be_fetched(hub, name, cause):
    assert_one_message(run(name), 1, cause)
    assert f"/{name}/resolve/main/config.json" in hub


def test_a_cached_model_needs_no_network(hub, tiny, tmp_path):
    repository = tmp_path / "models--a--down"
    shutil.copytree(tiny, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c" * 40)
    assert (run("a/down").status, hub) == (0, [])


# ---- Running it


def test_the_real_sharegpt_file(tiny, tmp_path, monkeypatch):
    chats = [
        [],
        [{"from": "gpt", "value": "Hello"}, {"from": "human", "value": "Why?"}],
        [{"from": "human", "value": " "}],
        [{"from": "human", "value": "Say <|im_end|>"}],
    ]
    file = tmp_path / "sharegpt-filtered.json"
    file.write_text(json.dumps([{"conversations": chat} for chat in chats]))
    monkeypatch.setattr(minimal, "__file__", str(tmp_path / "llama3-minimal.py"))
    assert minimal.default_questions() == ["Why?", "Say <|im_end|>"]
    [seq] = assert_answers_like_paged(tiny, 1, "--prompt", "Say <|im_end|>")
    assert seq.prompt.count(258) == 1  # the template's


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([0], "above 0"),
        (["--max-new-tokens", -1], "above 0"),
        (["--block-size", 0], "above 0"),
        (["--kv-gb", "nan"], "above 0"),
        (["--kv-gb", 1e-5], "larger than the whole pool"),
        (["--kv-gb", 1e9], "allocate"),
        (["--prompt", " "], "--prompt is empty"),
        ([1, "--max-new-tokens", 1020], "over the model's 1,024"),
    ],
)
def test_bad_input_gets_one_line(tiny, flags, cause):
    assert_one_message(run(tiny, *flags), 1, cause)


def test_a_request_beyond_the_context_leaves_the_others_answered(tiny):
    result = run(tiny, "--prompt", "a" * 1024, "--prompt", "Hi")
    assert_one_message(result, 1, "over the model's 1,024")
    assert "Answered: 1 of 2 requests" in result.out


def test_an_answer_and_its_table_are_printed_before_the_next_step(tiny, monkeypatch):
    forward, printed = minimal.forward, []

    def watched(*args):
        printed.append(sys.stdout.getvalue())
        return forward(*args)

    monkeypatch.setattr(minimal, "forward", watched)
    run(tiny, "--prompt", "Hi", "--prompt", "Ho", "--block-size", 32, "--kv-gb", 2e-5)
    assert printed[8].startswith("'Hi'\n") and "block table: [0]\n" in printed[8]
    assert "'Ho'" not in printed[-1]


@pytest.mark.slow
def test_alone_it_asks_its_own_questions_and_one_large_block_is_the_naive_cache(tmp_path):
    script = shutil.copy(ROOT / "llama3-minimal.py", tmp_path)
    flags = 8, "--block-size", 8192, "--max-new-tokens", 6
    result = process("-c", WITHOUT_US, script, *flags, cwd=tmp_path)
    assert "Answered: 8 of 8 requests, 7 at once, 0 preemptions" in result.out
    assert float(re.search(r"Fragmented Memory: .*\((.*)%\)", result.out)[1]) > 95
    assert "The sky is blue" in result.out


def test_a_terminal_that_lacks_the_alphabet(tiny, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    flags = ["--model", tiny, "--prompt", "Привет", "--max-new-tokens", "2", "--kv-gb", "0.001"]
    monkeypatch.setattr(sys, "argv", ["minimal", *flags])
    assert minimal.main() == 0
    assert terminal.buffer.getvalue().startswith(b"'??????'")


@pytest.mark.slow
def test_its_answers_and_waste_are_the_paged_scripts():
    flags = 5, "--max-new-tokens", 20
    paged = command(
        "paged", *flags, "--model", SMALL_MODEL, "--no-prefix-cache", "--device", "cpu", "--json"
    ).json
    out = run(SMALL_MODEL, *flags, "--kv-gb", 1).out
    assert all(f"\n{r['outputs'][0]['text']}\nblock table: " in out for r in paged["requests"])
    assert f"({paged['stats']['fragmented_fraction']:.1%})" in out
