"""Downloads, against a local server that answers as Hugging Face does, or as a bare mirror."""

import errno
import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from support import assert_one_message, command

from paged_llama.base.errors import BadInput
from paged_llama.model import hub

INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
LLAMA = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
LLAMA += ["model.safetensors.index.json", "1.safetensors", "2.safetensors"]
META = ["params.json", "tokenizer.model", "consolidated.00.pth", "consolidated.01.pth"]
META = [f"original/{name}" for name in META]
REPOSITORIES = {"a/both": LLAMA + META, "a/meta": META, "a/pickled": LLAMA[:3], "a/empty": []}
REPOSITORIES["a/fp8"] = [*LLAMA, "hf_quant_config.json"]
REPOSITORIES["a/lora"] = ["adapter_config.json"]
SHAPE = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 9}
SHAPE |= {"num_attention_heads": 4, "intermediate_size": 8}
BODIES = {"config.json": json.dumps(SHAPE), "model.safetensors.index.json": INDEX}
BODIES |= {"1.safetensors": "1" * 3000, "2.safetensors": "2" * 4000}
REFUSALS = {"a/gated": (401, "GatedRepo"), "a/blocked": (403, ""), "a/busy": (503, "")}


class Handler(BaseHTTPRequestHandler):
    """Serves files by name, and cannot list a repository."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        if self.server.down:
            return None  # the connection closes with no answer
        name, _, rest = self.path[1:].partition("/resolve/")
        file, body = rest.partition("/")[2], b""
        if name not in REPOSITORIES:
            status, code = REFUSALS.get(name, (401, "RepoNotFound"))
        elif file not in REPOSITORIES[name]:
            status, code = 404, "" if self.server.mirror else "EntryNotFound"
        else:
            status, code = 200, ""
            body = BODIES.get(file, json.dumps({"file": file})).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.down, server.mirror = [], False, True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        how = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        download = partial(huggingface_hub.hf_hub_download, **how)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        url = partial(huggingface_hub.hf_hub_url, endpoint=how["endpoint"])
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        assets = partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
        monkeypatch.setattr(huggingface_hub, "cached_assets_path", assets)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
        yield server
        server.shutdown()


def files(folder):
    return {path.name for path in folder.iterdir()}


def fetch(name):
    folder = hub.find_model(name)
    hub.fetch_weights(name, folder)
    return folder


def test_each_step_fetches_only_what_it_needs(server):
    assert files(hub.find_config("a/both")) == {"config.json"}
    assert files(hub.find_model("a/both")) == set(LLAMA[:5])
    assert files(fetch("a/both")) == set(LLAMA)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(("name", "wanted"), [("a/both", LLAMA), ("a/meta", META)])
def test_a_second_run_asks_nothing(server, capsys, mirror, name, wanted):
    server.mirror = mirror
    folder = fetch(name)
    assert files(folder) == {file.removeprefix("original/") for file in wanted}
    server.asked.clear()
    capsys.readouterr()
    assert (fetch(name), server.asked, capsys.readouterr().err) == (folder, [], "")


@pytest.mark.parametrize("missing", LLAMA + META)
def test_a_half_filled_cache_is_completed(server, missing):
    name = "a/meta" if missing in META else "a/both"
    path = fetch(name) / missing.removeprefix("original/")
    path.unlink()
    assert fetch(name) == path.parent and path.exists()


def test_another_programs_cache_with_no_network(server, capsys):
    for file in set(LLAMA) - {"chat_template.jinja"}:
        huggingface_hub.hf_hub_download("a/both", file)
    server.down = True
    folder = fetch("a/both")
    assert "Going on without chat_template.jinja" in capsys.readouterr().err
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(BadInput, match=r"tokenizer_config\.json of a/both: no network"):
        fetch("a/both")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/gated", "licence"),
        ("a/typo", "no such folder or public model"),
        ("a/empty", "with a config.json"),
        ("a/lora", "LoRA adapter"),
        ("a/blocked", "refuses it (HTTP 403)"),
        ("a/busy", "HTTP 503"),
        ("a/both", "no network"),
    ],
)
def test_a_failed_download_says_what_failed(server, name, cause):
    server.down = cause == "no network"
    assert_one_message(command("paged", "--model", name), 2, name, cause)


def test_weights_that_a_mirror_lacks_are_asked_for_again(server, monkeypatch):
    with pytest.raises(BadInput, match=r"has no model\.safetensors"):
        fetch("a/pickled")
    monkeypatch.setitem(REPOSITORIES, "a/pickled", [*LLAMA[:3], "model.safetensors"])
    assert "model.safetensors" in files(fetch("a/pickled"))


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, "There is not enough space on the disk"), "the disk is full"),
        (RuntimeError("IO Error: No space left on device (os error 28)"), "the disk is full"),
        (OSError(errno.EACCES, "Permission denied"), r"a/both: \[Errno 13\] Permission denied"),
    ],
)
def test_a_disk_that_refuses(server, monkeypatch, error, cause):
    def write(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    with pytest.raises(BadInput, match=cause):
        fetch("a/both")


def test_simulate_measures_quantised_weights_and_downloads_none(server):
    flags = "--gpu", "t4", "--chat-tokens", 10, "--json"
    assert command("simulate", "--model", "a/fp8", *flags).json["weight_bytes"] == 3000 + 4000
    assert not any(name.endswith(".safetensors") for name in files(hub.find_config("a/fp8")))
    server.down = True
    assert_one_message(command("simulate", "--model", "a/fp8", *flags), 2, "--weight-memory")


def test_simulate_needs_no_network_for_a_cached_config(server):
    hub.find_config("a/both")
    server.down = True
    result = command("simulate", "--model", "a/both", "--chat-tokens", 10)
    assert result.status == 0 and "Going on without hf_quant_config.json" in result.err


def test_a_config_file_stands_for_its_folder(tmp_path):
    for name in ("config.json", "model.gguf"):
        (tmp_path / name).write_text("{}")
    assert hub.find_config(str(tmp_path / "config.json")) == tmp_path
    with pytest.raises(BadInput, match="is a file"):
        hub.find_config(str(tmp_path / "model.gguf"))
