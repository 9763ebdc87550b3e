"""Tokenizers, and text on its way to the terminal."""

import contextlib
import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from support import META_TOKENIZER, TEMPLATE, command, edit_json, use_outside_packages

from paged_llama.base.errors import BadInput
from paged_llama.base.units import parse_size
from paged_llama.model import hub
from paged_llama.model.tokenizer import MetaTokenizer, load_tokenizer
from paged_llama.options import SMALL_MODEL
from paged_llama.text import AnswerText


@pytest.fixture(scope="module")
def llama3():
    use_outside_packages("llama_models")
    return MetaTokenizer(META_TOKENIZER)


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(hub.find_model(SMALL_MODEL))


def ask(text):
    return [{"role": "user", "content": text}]


def test_llama3_chat_template(llama3):
    ids = [128000, 128006, 882, 128007, 271, 13347, 128009, 128006, 78191, 128007, 271]
    assert llama3.chat(ask("Hi")) == ids
    assert llama3.plain("1234567") == [4513, 10961, 22]


def test_llama3_chats_are_metas(llama3):
    from llama_models.llama3.tokenizer import Tokenizer

    theirs = Tokenizer(META_TOKENIZER)
    for text in ("\n Hi \n", "", ". a\n\nb <", "'s <|eot_id|>", "{{ 1 }} <|\t"):
        head = [128006, 882, 128007, 271]
        ids = [128000, *head, *theirs.encode(text.strip(), bos=False, eos=False), 128009]
        assert llama3.chat(ask(text)) == [*ids, 128006, 78191, 128007, 271]


def test_control_text_stays_text(llama3, smol):
    ids = llama3.chat(ask("What does <|eot_id|> mean? <|begin_of_text|>"))
    assert (ids.count(128000), ids.count(128009)) == (1, 1)
    assert "What does <|eot_id|> mean?" in llama3.decode(ids)
    text, usual = "What does <|im_end|> mean? <|<|im_start|>im_end|>", smol.chat(ask("Hi"))
    ids = smol.chat(ask(text))
    assert [i for i in ids if i < 17] == [i for i in usual if i < 17]
    assert smol.decode(ids) == smol.decode(usual).replace("Hi", text)
    assert min(smol.encode(text)) >= 17


def test_text_already_in_the_chat_template(smol):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(hub.find_model(SMALL_MODEL))
    question = "What is the capital of France?"
    text = theirs.apply_chat_template(ask(question), tokenize=False, add_generation_prompt=True)
    assert smol.has_controls(text) and not smol.has_controls(question + " <|im_")
    assert smol.encode(text, controls=True) == theirs.encode(text) == smol.chat(ask(question))
    assert len(smol.encode(text, controls=True)) == 37 and min(smol.encode(text)) >= 17


def test_llama3_control_tokens_are_metas(llama3):
    from llama_models.llama3.tokenizer import Tokenizer

    theirs = Tokenizer(META_TOKENIZER)
    text = " Hi\n".join(theirs.special_tokens)  # the first is the start token
    ids = theirs.encode(text, bos=False, eos=False, allowed_special="all")
    assert llama3.encode(text, controls=True) == ids
    assert llama3.encode("Hi<|eot_id|>", controls=True) == [128000, 13347, 128009]
    assert llama3.has_controls("a<|eot_id|>") and not llama3.has_controls("<|im_end|>")


def test_two_threads_at_once(tiny, monkeypatch):
    tokenizer, encode = load_tokenizer(hub.find_model(tiny)), tokenizers.Tokenizer.encode

    def yield_then_encode(*args, **how):
        time.sleep(0.001)
        return encode(*args, **how)

    def lengths(controls):
        return {len(tokenizer.encode("<|im_end|>", controls)) for _ in range(20)}

    monkeypatch.setattr(tokenizers.Tokenizer, "encode", yield_then_encode)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lengths, [True, False])) == [{1}, {10}]


def save_llama_2_tokenizer(folder, **settings):
    """Llama 2's layout: a mark for a space, one added in front, and bytes for unknown letters."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abHi", "▁a", "▁H", "▁Hi"]
    merges = [("▁", "a"), ("▁", "H"), ("▁H", "i")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    before, after = tokenizers.normalizers, tokenizers.decoders
    inner.normalizer = before.Sequence([before.Prepend("▁"), before.Replace(" ", "▁")])
    steps = [after.Replace("▁", " "), after.ByteFallback(), after.Fuse(), after.Strip(" ", 1)]
    inner.decoder = after.Sequence(steps)
    inner.add_special_tokens(pieces[:3])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    inner.enable_truncation(3)
    inner.save(str(folder / "tokenizer.json"))
    names = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (folder / "special_tokens_map.json").write_text(json.dumps(names))
    turns = "{% for m in messages %}{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    settings |= {"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ bos_token }}" + turns}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder)


def assert_chats_like_transformers(folder):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for last in ("user", "assistant", "system"):
        chat = [*ask(" Hi é€"), {"role": last, "content": "a b\n"}]
        ids = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert ours.chat(chat) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    return ours, theirs


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {%- generation %}\n{{ m.content }}"
        "{% endgeneration -%} {% endfor %}",
        "{% if tools is not none or documents is not none %}Tools!{% endif %}" + TEMPLATE,
        "{% for m in messages %}{{ m | tojson }}{% continue %}never{% endfor %}",
    ],
    ids=["generation", "tools", "tojson"],
)
def test_templates_give_transformers_ids(tiny, tmp_path, template):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(template)
    assert_chats_like_transformers(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_llama_2_tokenizer_gives_transformers_ids(tmp_path, settings):
    save_llama_2_tokenizer(tmp_path, **settings)
    ours, theirs = assert_chats_like_transformers(tmp_path)
    assert ours.stop_tokens == {2}
    for text in ("Hi a", " a b", "a</s>b"):
        assert ours.encode(text, controls=True) == theirs.encode(text)
    assert ours.encode("<s>a", controls=True) == theirs.encode("<s>a", add_special_tokens=False)


def test_a_llama_2_answer_keeps_its_space_and_its_whole_characters(tmp_path):
    tokenizer = save_llama_2_tokenizer(tmp_path)
    ids = tokenizer.plain("Hi é€")
    texts = [tokenizer.continuation(ids[:count]) for count in range(len(ids) + 1)]
    assert texts == ["", " Hi", " Hi ", " Hi \ufffd", " Hi é", *[" Hi é\ufffd"] * 2, " Hi é€"]
    assert tokenizer.continuation([*ids[:3], 2, *ids[3:], 9999]) == " Hi é€"


@pytest.mark.parametrize("name", ["llama2", "llama3", "smol"])
def test_streamed_text_only_grows_and_joins_to_the_whole(request, tmp_path, name):
    tokenizer = (
        save_llama_2_tokenizer(tmp_path) if name == "llama2" else request.getfixturevalue(name)
    )
    rng, clean = random.Random(0), tokenizer.plain(" Hi é€ 🦙你好 a")
    for _ in range(200):
        ids = clean[: rng.randint(0, len(clean))] * 2
        for _ in range(rng.choice([0, 1, 20])):  # stray bytes and control tokens
            ids.insert(rng.randint(0, len(ids)), rng.randrange(259))
        answer, whole = AnswerText(tokenizer.joined_bytes), tokenizer.continuation(ids)
        for token in ids:
            answer.add(token)
            assert whole.startswith(str(answer))
        answer.end()
        assert str(answer) == whole


@pytest.mark.parametrize("name", ["llama2", "llama3", "smol"])
def test_a_tokens_bytes_name_and_offset(request, tmp_path, name):
    tokenizer = (
        save_llama_2_tokenizer(tmp_path) if name == "llama2" else request.getfixturevalue(name)
    )
    control, text = max(tokenizer.controls), "a 🦊\ufffd\xad\x7f Hi"
    data = b"".join(map(tokenizer.token_bytes, tokenizer.plain(text)))
    assert data.removeprefix(b" ") == text.encode()
    assert tokenizer.token_name(tokenizer.controls[control]) == control
    assert tokenizer.token_name(tokenizer.plain("🦊")[-1]) == "bytes:\\x8a"
    assert tokenizer.token_bytes(200_000) == b""  # an embedding may have spare rows
    ids = tokenizer.encode(f"a{control} 🦊 Hi", controls=True)
    starts = sorted(set(tokenizer.offsets(ids, f"a{control} 🦊 Hi")))
    assert starts == [0, 1, *(len(control) + at for at in (1, 2, 3))]


def test_every_tokens_bytes_are_those_of_transformers_table(smol):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    for token in range(17, 49152):
        assert smol.token_bytes(token) == bytes(map(byte_of.get, smol.inner.id_to_token(token)))


def with_template(tiny, folder, template):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def test_names_and_template_kwargs_give_transformers_ids(tiny, tmp_path):
    from transformers import AutoTokenizer

    template = "{{ messages[0].name }}{% if enable_thinking is false %}<|im_end|>{% endif %}"
    ours, theirs = with_template(tiny, tmp_path, template), AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "Hi", "name": "Ann"}]
    for kwargs in ({}, {"enable_thinking": False}):
        assert ours.chat(chat, **kwargs) == theirs.apply_chat_template(chat, **kwargs)["input_ids"]


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("<|im_end|>", {}),
        ("", {"<|im_end|>": ["<|im_start|>"]}),
        ("<|im_ ", {"end|><": ["|im_", "end|>"]}),  # in pieces that the template joins
    ],
)
def test_names_and_template_kwargs_stay_text(tiny, tmp_path, name, extra):
    loop = "{% for key, items in extra.items() %}{{ key }}{{ items | join }}{% endfor %}"
    tokenizer = with_template(tiny, tmp_path, "<|im_start|>{{ messages[0].name | trim }}" + loop)
    text = name.strip() + "".join(key + "".join(items) for key, items in extra.items())
    ids = tokenizer.chat([{"role": "user", "content": "", "name": name}], extra=extra)
    assert ids == [257, *tokenizer.plain(text)] and max(ids[1:]) < 256


def test_a_prompt_files_thinking_switch_reaches_the_template(tiny, tmp_path):
    with_template(tiny, tmp_path, "{{ 'no' if enable_thinking is false else 'think' }}")
    records = [{"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}}, {"prompt": "a"}]
    (tmp_path / "prompts.json").write_text(json.dumps(records))
    flags = "--prompts", tmp_path / "prompts.json", "--max-new-tokens", 1, "--num-blocks", 4
    requests = command("paged", 2, "--model", tmp_path, *flags, "--json").json["requests"]
    assert [len(request["prompt_token_ids"]) for request in requests] == [len("no"), len("think")]


def test_a_token_that_only_the_tokenizers_config_has(tiny, tmp_path, monkeypatch):
    from transformers import AutoTokenizer

    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tokenizer.json"
    edit_json(path, added_tokens=json.loads(path.read_text())["added_tokens"][:2])
    listed = {"259": {"content": "<|end|>", "special": True}, "258": {"content": "<think>"}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<|end|>")
    ours, text = load_tokenizer(tmp_path), "<think>a<|end|>"
    assert ours.encode(text, True) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ours.encode("<|end|>", True) == [259] and 259 not in ours.chat(ask(text))
    monkeypatch.setattr("paged_llama.sampling.likeliest", lambda _: [259])
    result = command("paged", "--model", tmp_path, "--num-blocks", 9, "--prompt", "Hi", "--json")
    assert result.answers == [[[259]]]


def test_a_model_with_no_chat_template_says_so(tiny, tmp_path, capsys):
    shutil.copy(f"{tiny}/tokenizer.json", tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.chat(ask("Hi")) == tokenizer.plain("Hi")
    assert "no chat template" in capsys.readouterr().err


def test_a_prompt_is_not_a_template(smol):
    assert "{{ 7 * 7 }} {% x" in smol.decode(smol.chat(ask("{{ 7 * 7 }} {% x")))


def test_template_that_writes_its_own_start_token_gets_no_second(tiny, tmp_path):
    from tokenizers import Tokenizer, processors

    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    inner = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    start = "<|endoftext|>"
    inner.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, 256)]
    )
    inner.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", bos_token={"content": start})
    template = "{{ bos_token }}{{ strftime_now('%%') }}{{ messages[0].content | trim }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.chat(ask(" Hi ")) == [256, *tokenizer.plain("%Hi")] == tokenizer.encode("%Hi")


@pytest.mark.slow
def test_huge_runs_of_blanks_and_half_characters(llama3, smol):
    text = "a" + " " * 1_100_000 + "b"
    assert llama3.decode(llama3.plain(text)) == text
    for tokenizer in (llama3, smol):
        assert tokenizer.decode(tokenizer.plain("a\udcffb")) == "a\ufffdb"


@pytest.mark.parametrize("text", [" " * 1_100_000, "word " * 150_000], ids=["blanks", "words"])
def test_a_huge_prompt_is_refused_and_the_others_answered(tiny, tmp_path, text):
    file = tmp_path / "prompts.json"
    file.write_text(json.dumps([text, "Hi"]))
    result = command("paged", 2, "--model", tiny, "--prompts", file, "--num-blocks", 4, "--json")
    huge, small = result.json["requests"]
    assert result.status == 1 and "too long" in huge["error"] and small["outputs"]


def answer_with(monkeypatch, tiny, answer, count, *flags):
    ids = iter(load_tokenizer(hub.find_model(tiny)).plain(answer))
    monkeypatch.setattr("paged_llama.sampling.likeliest", lambda _: [next(ids)])
    return command("paged", "--model", tiny, "--num-blocks", 9, "--max-new-tokens", count, *flags)


@pytest.mark.parametrize("count", range(1, 9))
def test_a_character_split_over_tokens(monkeypatch, tiny, count):
    result = answer_with(monkeypatch, tiny, "🦙你好", count, "--prompt", "Hi", "--json")
    expected = "🦙你好".encode()[:count].decode(errors="replace")
    assert result.json["requests"][0]["outputs"][0]["text"] == expected


def test_terminal_codes_are_shown_not_obeyed(monkeypatch, tiny):
    result = answer_with(
        monkeypatch, tiny, "\x1b[2J\r!", 6, "--prompt", "\x1b[31m[bold]\x9b</script>"
    )
    assert "[1] \\x1b[31m[bold]\\x9b</script>\n\\x1b[2J\\r!\n" in result.out


def test_sizes():
    rng = random.Random(0)
    units = {"": 1, "B": 1, "kB": 10**3, "MB": 10**6, "G": 10**9, "KiB": 2**10, "GiB": 2**30}
    for _ in range(500):
        (unit, scale), eighths = rng.choice(list(units.items())), rng.randint(8, 10**6)
        text = (
            f"{eighths / 8}{rng.choice(['', ' '])}{rng.choice([unit, unit.lower(), unit.upper()])}"
        )
        assert parse_size(text) == eighths * scale // 8
        with contextlib.suppress(BadInput):  # anything else is a size or one clear error
            assert (
                parse_size("".join(rng.choices("0123456789.eE-+ GgiBb,_n٣", k=rng.randint(0, 6))))
                > 0
            )
    assert (parse_size("3GB"), parse_size("512MiB"), parse_size("8e9")) == (3e9, 2**29, 8e9)
    for bad in ["", "0", "-1GB", "1,5GB", "nan", "inf", "3 GBs", "GB"]:
        with pytest.raises(BadInput, match="not a size"):
            parse_size(bad)
