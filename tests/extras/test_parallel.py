"""Tensor parallelism, with real processes and real sockets."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support import ROOT, Result, assert_one_message, command, greedy, save_tiny_llama, tokens
from support.workers import leading_in_this_process

from paged_llama import budget, device
from paged_llama.base.errors import OutOfMemory
from paged_llama.cli import launch
from paged_llama.extras.parallel import Shard, prepare_shard
from paged_llama.model.checkpoint import Checkpoint, parameters
from paged_llama.model.config import read_config
from paged_llama.options import Options

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="has run on Linux only")

HEAD_BYTES = 2 * 2 * 16 * 4  # a token's key and value for one KV head, in both layers
# Two prompts with a beginning in common, forked in mid-block, in a pool too small for all.
PROMPTS = [tokens(32) + tokens(5), tokens(32) + tokens(9), tokens(20)]
TIGHT = ("--samples", 2, "--num-blocks", 7, "--max-batch-tokens", 24)
NEW = 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Three KV heads, as SmolLM2 has, and an MLP that does not divide by three."""
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    return save_tiny_llama(tmp_path_factory.mktemp("three"), max_position_embeddings=8192, **shape)


@pytest.fixture
def flags(model, tmp_path):
    def make(prompts=PROMPTS, new=(NEW,) * 3):
        records = [
            {"prompt_token_ids": p, "max_tokens": n} for p, n in zip(prompts, new, strict=True)
        ]
        (path := tmp_path / "prompts.json").write_text(json.dumps(records))
        fixed = "--device", "cpu", "--ignore-eos", "--json"
        return [str(each) for each in (len(prompts), "--model", model, "--prompts", path, *fixed)]

    return make


def parallel(*args):
    with leading_in_this_process():
        return command("parallel", *args)


def assert_right_when_tight(result, model, workers):
    assert result.status == 0, result.err
    assert result.answers == [[greedy(model, prompt, NEW)] * 2 for prompt in PROMPTS]
    assert result.json["config"]["workers"] == workers
    assert min(result.stats[k] for k in ("preemptions", "copied_blocks", "cached_prompt_tokens"))
    assert result.stats["blocks_in_use_at_end"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("heads", [[3], [2, 1], [1, 1, 1]])
def test_transformers_tokens_with_sharing_forks_and_preemption(model, flags, heads):
    result = parallel(*flags(), *TIGHT, "--workers", len(heads))
    assert_right_when_tight(result, model, len(heads))
    assert result.stats["worker_kv_bytes"] == [7 * 16 * HEAD_BYTES * each for each in heads]
    assert (result.stats["all_reduce_seconds"] > 0) == (len(heads) > 1)
    alone = command("paged", *flags(), *TIGHT)
    totals = {"workers": len(heads), "weight_bytes": sum(result.stats["worker_weight_bytes"])}
    assert result.json["config"] == alone.json["config"] | totals
    for name in alone.stats.keys() - {"generate_seconds"}:
        assert result.stats[name] == alone.stats[name]


@pytest.mark.slow
def test_the_budget_is_for_each_worker_and_samples_are_the_scripts(flags, monkeypatch):
    arguments = [*flags(), "--samples", 3, "--temperature", 1, "--kv-memory", 12 * 16 * HEAD_BYTES]
    alone = command("paged", *arguments)
    prompts = io.BytesIO(Path(arguments[4]).read_bytes())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(prompts)))
    arguments[4] = "-"  # which only worker 0 can read
    result = parallel(*arguments)
    assert (alone.json["config"]["num_blocks"], result.json["config"]["num_blocks"]) == (4, 6)
    assert result.stats["peak_running"] > alone.stats["peak_running"]
    assert result.answers == alone.answers and result.answers[0][0] != result.answers[0][1]
    assert 0 < result.stats["all_reduce_seconds"] < result.stats["generate_seconds"]


@pytest.mark.parametrize("world", [2, 3])
def test_the_slices_are_the_whole_and_a_worker_holds_only_its_own(model, world):
    config = read_config(Path(model))
    checkpoint = Checkpoint(Path(model), config)
    read = checkpoint.reader()
    for name in (name for name in checkpoint.shapes if name.endswith("_proj")):
        slices = [Shard(rank, world).read_slice(config, read, name) for rank in range(world)]
        axis = int(slices[0].shape[0] == read(name).shape[0])
        assert torch.equal(torch.cat(slices, axis), read(name))
    options = Options(model=model, device="cpu", dtype="float16")  # plain tensors, easy to count
    for rank in range(world):
        _, run = prepare_shard(options, launch.Place(rank, world, "cpu", world))
        held = [run.model.embed.__self__, run.model.head, run.model.norm]
        for layer in run.model.layers:
            held += [layer.qkv, layer.gate_up, layer.out.args[0], layer.down.args[0]]
            held += [layer.attention_norm, layer.mlp_norm]
        tensors = [getattr(each, "weight", each) for each in held]
        sizes = [each.untyped_storage().nbytes() for each in tensors if torch.is_tensor(each)]
        assert sum(sizes) == run.weight_bytes < 2 * parameters(config) * 0.75


def test_a_model_too_large_for_one_device_fits_on_three(model, monkeypatch):
    room = int(4 * parameters(read_config(Path(model))) * 0.8)
    monkeypatch.setattr(device, "memory", lambda _: (room, room))
    monkeypatch.setattr(budget, "HEADROOM", 0)
    options = Options(model=model, device="cpu", num_blocks=1)
    _, run = prepare_shard(options, launch.Place(0, 3, "cpu", workers_on_device=1))
    assert run.num_blocks == 1
    for workers in 1, 3:
        with pytest.raises(OutOfMemory):
            prepare_shard(options, launch.Place(0, workers, "cpu", workers_on_device=workers))


def test_refusals_come_before_any_process_starts(flags, monkeypatch):
    monkeypatch.setattr(launch, "started_followers", None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    assert_one_message(command("parallel", *flags(), "--workers", 4), 2, "4 workers", "3 KV heads")
    assert_one_message(command("parallel", *flags(), "--workers", 0), 2, "--workers")
    assert_one_message(command("parallel", *flags(), "--compile"), 2, "--compile")
    assert_one_message(command("parallel", *flags(), "--kv-memory", 1000), 2, "holds no block")
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    monkeypatch.setattr(os, "environ", os.environ | place | {"TORCHELASTIC_RUN_ID": "none"})
    assert_one_message(command("parallel", *flags(), "--workers", 2), 2, "torchrun has started 3")


def test_more_workers_than_mlp_units(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "started_followers", None)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    narrow = save_tiny_llama(tmp_path, intermediate_size=3, num_key_value_heads=4)
    result = command("parallel", 1, "--model", narrow, "--device", "cpu", "--workers", 4)
    assert_one_message(result, 2, "4 workers", "3 MLP units")


def test_workers_that_disagree_are_refused(flags, monkeypatch):
    start = launch.started_followers

    def with_other_blocks(place, work):
        [options] = work.args
        return start(place, partial(work.func, replace(options, block_size=8)))

    monkeypatch.setattr(launch, "started_followers", with_other_blocks)
    result = parallel(*flags())
    assert_one_message(result, 2, "the workers differ")
    assert not result.out


@pytest.mark.slow
def test_bfloat16_where_only_one_worker_has_numba(model, flags, tmp_path, monkeypatch):
    """The CPU matmul returns float32 and torch's does not, yet their terms must add up."""
    pytest.importorskip("numba")
    (tmp_path / "numba.py").write_text("open(__file__ + '.tried', 'w'); raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)  # which only a new process will notice
    with leading_in_this_process("spawn"):
        result = command("parallel", *flags(new=[2] * 3), "--dtype", "bfloat16")
    assert result.answers == [[greedy(model, prompt, 2)] for prompt in PROMPTS]
    assert result.json["config"]["attention"] == "cpu" and (tmp_path / "numba.py.tried").exists()


# ---- Two machines ------------------------------------------------------------------------------


@pytest.fixture
def machines():
    """Two new network namespaces with a cable between them, and none to anywhere else.

    For each, the words that run a command in it. They last as long as their `cat`.
    """
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs iproute2 and util-linux")

    def run(*words):
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"cannot set up network namespaces: {done.stderr}")

    with contextlib.ExitStack() as stack:

        def namespace(*make):
            pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
            holder = stack.enter_context(
                subprocess.Popen([*make, "sh", "-c", "echo; exec cat"], **pipes)
            )
            if not holder.stdout.readline():
                pytest.skip("cannot make a network namespace")
            pid = str(holder.pid)
            return pid, ["nsenter", "--target", pid, "--user", "--net", "--preserve-credentials"]

        _, one = namespace("unshare", "--user", "--map-root-user", "--net")
        pid, two = namespace(*one, "unshare", "--net")
        run(*one, *f"ip link add cable type veth peer name cable netns {pid}".split())
        for number, inside in enumerate([one, two], 1):
            run(*inside, "ip", "address", "add", f"10.0.0.{number}/24", "dev", "cable")
            for link in ("lo", "cable"):
                run(*inside, "ip", "link", "set", link, "up")
        yield one, two


def torchrun(machines, *arguments):
    """One worker on each machine."""
    nodes = []
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    for rank, inside in enumerate(machines):
        line = ["-m", "torch.distributed.run", "--nnodes", 2, "--node-rank", rank]
        line += ["--master-addr", "10.0.0.1", "-m", "paged_llama", "parallel", *arguments]
        line = [*inside, "env", "GLOO_SOCKET_IFNAME=cable", sys.executable, *map(str, line)]
        nodes.append(subprocess.Popen(line, **how))
    try:
        outputs = [node.communicate(timeout=200) for node in nodes]
        return [Result(node.returncode, *out) for node, out in zip(nodes, outputs, strict=True)]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.slow
def test_torchrun_across_two_network_namespaces(model, flags, machines):
    first, second = torchrun(machines, *flags(), *TIGHT)
    assert_right_when_tight(first, model, 2)
    assert (second.status, second.out) == (0, "")
