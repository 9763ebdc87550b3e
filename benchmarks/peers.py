"""Other engines on the benchmark's workload. throughput.py runs each in a process of its own:

    python peers.py ENGINE SETTING JOB.json

For each line on stdin, it answers the job's requests and prints {"seconds": ..., "answers": ...}.
It imports nothing of ours, so the peers can live in an environment of their own.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # or OpenVINO reports its use to Intel

Requests = list[tuple[list[int], int]]  # each one's prompt, and how many tokens to add
Answers = list[list[int]]
Engine = Callable[[Requests], Answers]


@dataclass
class Job:
    model: str  # the checkpoint's folder
    converted: str  # a folder for its copies in the peers' formats
    threads: int
    requests: Requests


# ---- transformers ------------------------------------------------------------------------------


def transformers(setting: str, job: Job) -> Engine:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def answer_batch(requests: Requests) -> Answers:
        width = max(len(prompt) for prompt, _ in requests)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in requests])
        rows = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(count for _, count in requests),
            do_sample=False,
            pad_token_id=0,
        )
        return [rows[i, width : width + count].tolist() for i, (_, count) in enumerate(requests)]

    def answer_sorted(requests: Requests) -> Answers:
        """A batch is padded to its longest prompt, so batches of like prompts may do better."""
        order = sorted(range(len(requests)), key=lambda i: len(requests[i][0]))
        answers: dict[int, list[int]] = {}
        for start in range(0, len(order), 8):
            batch = order[start : start + 8]
            answers.update(zip(batch, answer_batch([requests[i] for i in batch]), strict=True))
        return [answers[i] for i in range(len(requests))]

    return answer_sorted if setting == "sorted batches of 8" else answer_batch


# ---- OpenVINO ----------------------------------------------------------------------------------

# By default it multiplies in bfloat16 where the processor can, and keeps its cache in 8 bits.
OPENVINO_FLOAT32 = {
    "KV_CACHE_PRECISION": "f32",
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


def export_openvino(job: Job, weights: str) -> Path:
    folder = Path(job.converted, f"openvino-{weights}")
    if not (folder / "openvino_model.xml").exists():
        command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        command += ["--model", job.model, "--task", "text-generation-with-past"]
        command += ["--weight-format", weights, str(folder)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return folder


def openvino(setting: str, job: Job, weights: str = "fp16", float32: bool = False) -> Engine:
    """`setting` is "stateful", which has no paging, or such as "256 tokens a step"."""
    import openvino as ov
    import openvino_genai as genai

    folder = export_openvino(job, weights)
    properties: dict[str, object] = {"INFERENCE_NUM_THREADS": job.threads}
    if float32:
        properties |= OPENVINO_FLOAT32

    def greedy(count: int) -> genai.GenerationConfig:
        return genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)

    def tensor(prompt: list[int]) -> ov.Tensor:
        return ov.Tensor(np.array([prompt], np.int64))

    if setting == "stateful":
        single = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **properties)
        return lambda requests: [
            single.generate(tensor(prompt), greedy(count)).tokens[0] for prompt, count in requests
        ]

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # GB
    scheduler.max_num_batched_tokens = int(setting.split()[0])
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def answer(requests: Requests) -> Answers:
        prompts = [tensor(prompt) for prompt, _ in requests]
        configs = [greedy(count) for _, count in requests]
        return [result.m_generation_ids[0] for result in pipeline.generate(prompts, configs)]

    return answer


# ---- llama.cpp ---------------------------------------------------------------------------------


def write_gguf(folder: Path, path: Path, weights: str) -> None:
    """The weights in llama.cpp's format. It is given token ids, so it needs no vocabulary."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in folder.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            part = name.split(".")[-2]
            if part in heads:  # its RoPE pairs neighbouring rows, as Meta's does
                weight = weight.unflatten(0, (heads[part], 2, -1)).transpose(1, 2).flatten(0, 2)
            kind = gguf.GGMLQuantizationType[weights if weight.dim() == 2 else "F32"]
            stored = gguf.quantize(weight.float().numpy(), kind)
            target = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor(target, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Continuous batching through `llama_decode`. A setting may say "split cache" or "no flash"."""

    def __init__(self, setting: str, job: Job, weights: str) -> None:
        import llama_cpp

        path = Path(job.converted, f"{weights}.gguf")
        if not path.exists():
            write_gguf(Path(job.model), path, weights)
        self.lib = lib = llama_cpp
        lib.llama_backend_init()
        model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        self.vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

        lengths = [len(prompt) + count for prompt, count in job.requests]
        params = lib.llama_context_default_params()
        params.kv_unified = "split cache" not in setting
        params.flash_attn_type = 0 if "no flash" in setting else 1
        params.n_seq_max = len(lengths)
        params.n_batch = sum(lengths) + 256
        params.n_ctx = params.n_batch if params.kv_unified else len(lengths) * (max(lengths) + 256)
        params.n_threads = params.n_threads_batch = job.threads
        self.context = lib.llama_init_from_model(model, params)
        self.cache = lib.llama_get_memory(self.context)
        self.batch = lib.llama_batch_init(sum(lengths), 0, 1)

    def __call__(self, requests: Requests) -> Answers:
        self.lib.llama_memory_clear(self.cache, False)
        answers: Answers = [[] for _ in requests]
        work = {seq: (0, prompt) for seq, (prompt, _) in enumerate(requests)}
        while work:
            chosen = self.step(work)
            work = {}
            for seq, token in chosen.items():
                prompt, count = requests[seq]
                position = len(prompt) + len(answers[seq])
                answers[seq].append(token)
                if len(answers[seq]) < count:
                    work[seq] = position, [token]
                else:
                    self.lib.llama_memory_seq_rm(self.cache, seq, -1, -1)
        return answers

    def step(self, work: dict[int, tuple[int, list[int]]]) -> dict[int, int]:
        """From each sequence's position and new tokens to its next token."""
        batch = self.batch
        last_rows = {}
        row = 0
        for seq, (start, tokens) in work.items():
            for index, token in enumerate(tokens):
                batch.token[row] = token
                batch.pos[row] = start + index
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = seq
                batch.logits[row] = index == len(tokens) - 1
                row += 1
            last_rows[seq] = row - 1
        batch.n_tokens = row
        if self.lib.llama_decode(self.context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        return {seq: self.likeliest(row) for seq, row in last_rows.items()}

    def likeliest(self, row: int) -> int:
        logits = self.lib.llama_get_logits_ith(self.context, row)
        return int(np.ctypeslib.as_array(logits, (self.vocab,)).argmax())


ENGINES: dict[str, Callable[[str, Job], Engine]] = {
    "openvino": openvino,
    "openvino-int8": partial(openvino, weights="int8"),
    "openvino-float32": partial(openvino, float32=True),
    "llama.cpp-q8": partial(LlamaCpp, weights="Q8_0"),
    "llama.cpp-bf16": partial(LlamaCpp, weights="BF16"),
    "transformers": transformers,
}


def main() -> None:
    name, setting, file = sys.argv[1:]
    job = Job(**json.loads(Path(file).read_text()))
    engine = ENGINES[name](setting, job)
    engine([([7] * 8, 4)])  # warm up
    for _ in sys.stdin:
        began = time.perf_counter()
        answers = engine(job.requests)
        print(json.dumps({"seconds": time.perf_counter() - began, "answers": answers}), flush=True)


if __name__ == "__main__":
    main()
