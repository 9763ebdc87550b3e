"""The engines that throughput.py can time, and the process in which each of them runs."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.common import Answers
from paged_llama.base.errors import BadInput


@dataclass(frozen=True)
class Ours:
    label: str
    options: Mapping[str, object] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peer:
    """Its key is its name in peers.py. The settings are tried in the first round."""

    label: str
    package: str
    for_a_batch: tuple[str, ...]
    for_one_request: tuple[str, ...]


# Numba and torch then use only what a laptop of 2020 has: no AVX-512, VNNI or bfloat16.
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
}
OURS = {
    "float32": Ours("llama3-paged.py"),
    "int8": Ours("--quantization int8", {"quantization": "int8"}),
    "bfloat16": Ours("--dtype bfloat16", {"dtype": "bfloat16"}),
    "int8-bfloat16": Ours(
        "--quantization int8 --dtype bfloat16", {"quantization": "int8", "dtype": "bfloat16"}
    ),
    "compile": Ours("--compile", {"compile": True}),
    "int8-compile": Ours(
        "--quantization int8 --compile", {"quantization": "int8", "compile": True}
    ),
    "avx2": Ours("llama3-paged.py, AVX2 only", {}, _AVX2),
    "avx2-int8": Ours("--quantization int8, AVX2 only", {"quantization": "int8"}, _AVX2),
}

_OPENVINO = ("256 tokens a step", "1024 tokens a step"), ("256 tokens a step", "stateful")
_LLAMA_CPP = ("flash", "flash, split cache"), ("flash", "no flash")
PEERS = {
    "openvino": Peer("OpenVINO GenAI, default", "openvino_genai", *_OPENVINO),
    "openvino-int8": Peer("OpenVINO GenAI, int8 weights", "openvino_genai", *_OPENVINO),
    "openvino-float32": Peer("OpenVINO GenAI, float32", "openvino_genai", *_OPENVINO),
    "llama.cpp-q8": Peer("llama.cpp, Q8_0", "llama_cpp", *_LLAMA_CPP),
    "llama.cpp-bf16": Peer("llama.cpp, bf16", "llama_cpp", *_LLAMA_CPP),
    "transformers": Peer(
        "transformers", "transformers", ("sorted batches of 8", "one batch"), ("one batch",)
    ),
}


@dataclass
class Round:
    seconds: float
    answers: Answers


class Worker:
    """ours.py or peers.py in a process of its own. It loads once, and sleeps between rounds."""

    def __init__(
        self, name: str, command: list[str | Path], environment: Mapping[str, str]
    ) -> None:
        self.name = name
        self.command = command
        self.environment = {**os.environ, **environment}
        self.process: subprocess.Popen[str] | None = None
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115

    def measure(self) -> Round:
        if self.process is None:  # not sooner, or its loading would disturb another's round
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=self.environment,
                text=True,
            )
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith('{"seconds"'):  # a peer may print other things too
                return Round(**json.loads(line))
        self.log.seek(0)
        last_line = self.log.read().strip().rpartition("\n")[2]
        raise BadInput(f"{self.name} ended with status {self.process.wait()}: {last_line}")

    def close(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self.log.close()
