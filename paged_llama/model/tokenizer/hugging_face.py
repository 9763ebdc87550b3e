"""The `Tokenizer` for Hugging Face's tokenizer.json, built on the tokenizers library.

transformers would load it in one call, but takes seconds to import. So this file repeats the few
adjustments that transformers makes, and tests check that both give the same ids.
"""

import json
import threading
from pathlib import Path

import tokenizers

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.model.folder import JsonObject, read_json
from paged_llama.model.tokenizer.base import Tokenizer, well_formed
from paged_llama.model.tokenizer.templates import ChatTemplate

IS_TOKENIZERS_1 = hasattr(tokenizers.Tokenizer, "compile")  # version 1.0 changed the interface
REPLACEMENT = "\ufffd"  # the decoder's output for an incomplete UTF-8 character

# A byte-level BPE vocabulary writes each byte as the Latin-1 character of the same value. Bytes
# with no visible character (controls, spaces and the soft hyphen) get stand-ins from U+0100
# onwards instead. This table maps each stand-in back to its byte.
_INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_OF_STAND_IN = dict(enumerate(_INVISIBLE_BYTES, start=0x100))


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        folder = path.parent
        settings = _read_settings(folder)
        try:
            inner = _read_tokenizer(path, settings)
            self.inner = inner.compile() if IS_TOKENIZERS_1 else inner
        except Exception as error:  # the library raises nothing more specific
            raise BadInput(f"{path} is damaged ({first_line(error)})") from error
        self._lock = threading.Lock()
        self._dummy_prefix = self.plain("a")  # see _decode_token

        added = self.inner.added_tokens if IS_TOKENIZERS_1 else inner.get_added_tokens_decoder()
        controls = {token.content: id_ for id_, token in added.items() if token.special}
        token_names = _token_names(settings)
        template = _read_template(folder, settings, token_names)
        if template is None:
            note(f"{folder} has no chat template, so a prompt is continued as it stands")
        super().__init__(controls, template, token_names.get("eos_token"))

    def decode(self, ids: list[int]) -> str:
        return str(self.inner.decode(ids, skip_special_tokens=True))

    def _encode(self, text: str, controls: bool = False, start: bool = False) -> list[int]:
        text = well_formed(text)
        # In the library's words, to "encode special tokens" is to treat them as ordinary text.
        if IS_TOKENIZERS_1:
            encoding = self.inner.encode(
                text, add_special_tokens=start, encode_special_tokens=not controls
            )
        else:
            with self._lock:  # before 1.0, the option is an attribute that all threads share
                self.inner.encode_special_tokens = not controls
                encoding = self.inner.encode(text, add_special_tokens=start)
        return list(encoding.ids)

    def _decode_token(self, token: int) -> bytes:
        # Llama 2's decoder drops a leading space, so the token is decoded after a dummy prefix.
        before = self.decode(self._dummy_prefix)
        text = self.decode([*self._dummy_prefix, token])[len(before) :]
        if REPLACEMENT not in text:
            return text.encode()
        # The token may be an incomplete character. Recover its bytes from the vocabulary's entry.
        spelling: str = self.inner.id_to_token(token)
        if REPLACEMENT in spelling:  # the token really contains U+FFFD
            return text.encode()
        if spelling.startswith("<0x"):  # Llama 2 spells a byte as <0xF0>
            return bytes.fromhex(spelling[3:5])
        return spelling.translate(_BYTE_OF_STAND_IN).encode("latin-1")


def _read_settings(folder: Path) -> JsonObject:
    """tokenizer_config.json, to which older models add special_tokens_map.json."""
    settings = read_json(folder / "tokenizer_config.json")
    is_older_layout = "added_tokens_decoder" not in settings
    if is_older_layout:
        settings |= read_json(folder / "special_tokens_map.json")
    return settings


def _token_names(settings: JsonObject) -> dict[str, str]:
    """The named tokens, such as {"eos_token": "</s>"}. Older files store each as an object."""
    names = {}
    for key, value in settings.items():
        name = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(name, str):
            names[key] = name
    return names


def _read_tokenizer(path: Path, settings: JsonObject) -> tokenizers.Tokenizer:
    """tokenizer.json, changed as transformers changes it on loading."""
    description: JsonObject = json.loads(path.read_bytes())
    # The file may have kept the padding or truncation of the last call before it was saved.
    description["truncation"] = None
    description["padding"] = None
    is_llama_class = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama_class and description["model"].get("byte_fallback"):
        description["normalizer"] = None
        description["pre_tokenizer"] = _llama_2_pre_tokenizer(settings)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))

    # Some tokens are listed only in tokenizer_config.json. Adding them in order restores their ids.
    known = {token["content"] for token in description.get("added_tokens", ())}
    listed = settings.get("added_tokens_decoder") or {}
    in_order = [listed[id_] for id_ in sorted(listed, key=int)]
    missing = [token for token in in_order if token["content"] not in known]
    tokenizer.add_tokens([tokenizers.AddedToken(**token) for token in missing])
    return tokenizer


def _llama_2_pre_tokenizer(settings: JsonObject) -> JsonObject:
    """Llama 2 adds a space before the text and, with `legacy`, after each control token too."""
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    elif settings.get("legacy"):
        scheme = "always"
    else:
        scheme = "first"
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def _read_template(
    folder: Path, settings: JsonObject, token_names: dict[str, str]
) -> ChatTemplate | None:
    """The chat template, from chat_template.jinja or, in older models, tokenizer_config.json."""
    description = f"the chat template in {folder}"
    file = folder / "chat_template.jinja"
    try:
        source = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
        if isinstance(source, list):  # several named templates
            source = {entry["name"]: entry["template"] for entry in source}["default"]
        return ChatTemplate(source, token_names, description) if source else None
    except Exception as error:
        raise BadInput(f"{description} cannot be read ({first_line(error)})") from error
