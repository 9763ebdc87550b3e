"""Qwen2, Qwen3, Mistral, and Llamas whose files disagree with each other, against transformers."""

import json
import shutil
import sys
from functools import cache
from itertools import cycle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_one_message, command, edit_json, process, save_tiny_llama, tokens

from paged_llama import LLM, SamplingParams
from paged_llama.kernels.cpu import threads
from paged_llama.model.config import read_config
from paged_llama.model.tokenizer import load_tokenizer

KINDS = ["qwen2", "qwen3", "mistral"]
PROMPTS = [tokens(37), tokens(5), tokens(20)]
NEW = 12


def save(folder, kind, **changes):
    """As in Qwen's, the embedding has more rows than the tokenizer has tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    save_tiny_llama(folder)  # for its tokenizer
    settings = {"vocab_size": 320, "hidden_size": 96, "intermediate_size": 104}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3}
    settings |= {"max_position_embeddings": 1024, "initializer_range": 0.2, "eos_token_id": 258}
    settings |= {"head_dim": 32, "tie_word_embeddings": True} if kind == "qwen3" else {}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | changes))
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.normal_(0 if "bias" in name else 1, 0.5)
    model.save_pretrained(folder)
    return str(folder)


@cache
@torch.no_grad()
def reference(folder, new=NEW):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = [list(prompt) for prompt in PROMPTS]
    for ids in answers * new:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return [[ids[-new:]] for ids in answers]


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize(("script", "attention"), [("naive", "torch"), ("paged", "cpu")])
def test_the_scripts_give_transformers_tokens(decode, model, script, attention):
    result = decode(script, PROMPTS, NEW, "--attention", attention, model=model)
    assert result.answers == reference(model)
    assert "no use for" not in result.err and "sliding window" not in result.err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits(decode, model, dtype):
    answers = decode("paged", PROMPTS, 1, "--dtype", dtype, model=model).answers
    assert sum(a == b for a, b in zip(answers, reference(model, 1), strict=True)) >= 2


def test_the_python_api_and_ids_that_the_tokenizer_lacks(model):
    llm = LLM(model, device="cpu", kv_memory=10**7)
    params = SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], params)
    assert [[list(result.outputs[0].token_ids)] for result in results] == reference(model)
    assert max(max(ids) for (ids,) in reference(model)) >= 260


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="has run on Linux only")
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_workers_take_their_heads_biases_and_whole_norms(kind, tmp_path):
    model = save(tmp_path / kind, kind)
    (path := tmp_path / "p.json").write_text(json.dumps([{"prompt_token_ids": p} for p in PROMPTS]))
    flags = "--model", model, "--prompts", path, "--max-new-tokens", NEW, "--num-blocks", 16
    result = process(
        "-m", "paged_llama", "parallel", 3, *flags, "--device", "cpu", "--ignore-eos", "--json"
    )
    assert result.answers == reference(model)


QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 49, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("kind", "window"), [("mistral", {"sliding_window": 49}), ("qwen2", QWEN_WINDOW)]
)
def test_a_sliding_window_caps_the_context(decode, tmp_path, kind, window):
    folder = save(tmp_path / "model", kind, **window)
    result = decode("paged", PROMPTS[:1], 30, model=folder)
    assert "sliding window of 49" in result.err
    assert result.answers == reference(folder)[:1]  # 37 + 12 tokens
    assert_one_message(command("paged", "--model", folder, "--max-seq-len", 50), 2, "model's 49")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"sliding_window": 64}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 40}),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 3, "sliding_window": 64}),
    ],
)
def test_what_a_config_leaves_out_is_as_in_transformers(tmp_path, kind, fields):
    from transformers import AutoConfig, DynamicCache

    sizes = {"hidden_size": 2048, "num_hidden_layers": 32, "num_attention_heads": 32}
    sizes |= {"model_type": kind, "intermediate_size": 8, "vocab_size": 9}
    (tmp_path / "config.json").write_text(json.dumps(sizes | fields))
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path)
    sliding = sum(DynamicCache(config=theirs).is_sliding)
    assert ours.context == (theirs.sliding_window if sliding else theirs.max_position_embeddings)
    assert (ours.windowed_layers, ours.kv_heads) == (sliding, theirs.num_key_value_heads)
    assert (ours.head_dim, ours.tied) == (getattr(theirs, "head_dim", 64), False)


# What the templates of Qwen3 and of Mistral ask of Jinja.
TEMPLATES = [
    "{% set ns = namespace(last=-1) %}{% for m in messages[::-1] %}"
    "{% if ns.last < 0 and m.role == 'user' and not m.content.startswith('<tool') %}"
    "{% set ns.last = (messages|length - 1) - loop.index0 %}{% endif %}{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% set text = m.content.split('</think>')[-1].lstrip('\\n') if loop.index0 < ns.last "
    "else m.content %}{% if m.tool_calls or m.reasoning_content is defined %}?{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' + text + '<|im_end|>\\n' }}{% endfor %}"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}",
    "{% set turns = messages[1:] if messages[0]['role'] == 'system' else messages %}"
    "{% set users = turns | selectattr('role', 'equalto', 'user') | list %}"
    "{% set ns = namespace() %}{% set ns.index = 0 %}{{ bos_token }}{% for m in turns %}"
    "{% if (m['role'] == 'user') != (ns.index % 2 == 0) %}{{ raise_exception('No') }}{% endif %}"
    "{% set ns.index = ns.index + 1 %}{% if tools is not none %}[TOOLS]{% endif %}"
    "{% if m == users[-1] %}{{ messages[0]['content'] }}{% endif %}"
    "{{ '[INST] ' + m['content']|trim + eos_token }}{% endfor %}",
]


@pytest.mark.parametrize("template", TEMPLATES, ids=["qwen3", "mistral"])
def test_the_features_of_their_chat_templates(tmp_path, template):
    from transformers import PreTrainedTokenizerFast

    save_tiny_llama(tmp_path)
    ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": None}
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template, **ends)
    turns = [("system", "Be brief"), ("user", "Hi"), ("assistant", "<think>Hm</think>\n\nHo ")]
    chat = [{"role": role, "content": text} for role, text in [*turns, ("user", "Why?")]]
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    assert load_tokenizer(tmp_path).chat(chat) == expected["input_ids"]


# ---- Llamas whose files disagree

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def edit_weights(folder, change):
    path = Path(folder) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    change(weights)
    path.unlink()
    save_file(weights, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda weights: None, False),
        (lambda weights: weights.pop(EMBEDDING), True),
        (lambda weights: weights[HEAD].copy_(weights[EMBEDDING]), True),
    ],
    ids=["two that differ", "only the head", "two that are equal"],
)
def test_a_config_that_says_tied(decode, tmp_path, change, tied):
    folder = save_tiny_llama(tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", tie_word_embeddings=True)
    edit_weights(folder, change)
    result = decode("paged", PROMPTS, NEW, model=folder)
    assert result.answers == reference(folder) and "no use for" not in result.err
    assert LLM(folder, device="cpu", kv_memory=10**6).engine.run.config.tied == tied


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("q_norm.weight", 0, "1 stored weight, such as model.layers.0.self_attn.q_norm.weight"),
        ("q_proj.bias", 2, "biases"),
        ("rotary_emb.inv_freq", 0, ""),  # which older releases of transformers saved
    ],
)
def test_a_weight_that_nothing_reads(decode, tmp_path, name, status, words):
    folder = save_tiny_llama(tmp_path / "model")
    extra = {f"model.layers.0.self_attn.{name}": torch.ones(16)}
    edit_weights(folder, lambda weights: weights.update(extra))
    result = decode("paged", PROMPTS, 1, model=folder)
    assert result.status == status and words in result.err
    assert words or name not in result.err


def test_rope_scaling_beside_plain_rope_parameters(decode, tmp_path):
    plain, scaled = (save_tiny_llama(tmp_path / name) for name in ("plain", "scaled"))
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    both = {"rope_scaling": scaling, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    edit_json(tmp_path / "scaled" / "config.json", **both)
    answers = decode("paged", PROMPTS, NEW, model=scaled).answers
    assert answers == reference(scaled) != reference(plain)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_qwen_compiles_and_a_busy_machine_does_not_compile_it_again(decode, tmp_path, monkeypatch):
    model, idle = save(tmp_path / "qwen", "qwen3"), cycle([99, 1])
    monkeypatch.setattr(threads._load, "idle_cores", lambda: next(idle))
    monkeypatch.setattr(torch._dynamo.config, "error_on_recompile", True)
    result = decode("paged", PROMPTS[:1], NEW, "--compile", "--max-batch-tokens", 1, model=model)
    assert result.answers == reference(model)[:1]
