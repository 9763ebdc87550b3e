"""Workers that die or freeze, in real processes, and workers on GPUs, which are pretend ones."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support import assert_one_message, command, greedy, save_tiny_llama, tokens
from support.pretend import Gpu, gpu
from support.workers import ShellJob, eventually, leading_in_this_process

from paged_llama.base.errors import BadInput, OutOfMemory
from paged_llama.cli import launch, signals
from paged_llama.cli.launch import followers, watchdog
from paged_llama.cli.launch.place import NCCL_BYTES
from paged_llama.extras import parallel
from paged_llama.options import Options

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="freezes processes with SIGSTOP")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_key_value_heads": 4, "max_position_embeddings": 8192}
    return save_tiny_llama(tmp_path_factory.mktemp("four"), **shape)


@pytest.fixture
def arguments(model, tmp_path):
    """One request that ends at once, and one that goes on and on."""
    records = [{"prompt_token_ids": tokens(9), "max_tokens": count} for count in (2, 8000)]
    file = tmp_path / "prompts.json"
    file.write_text(json.dumps(records))
    return ["2", "--model", model, "--prompts", file, "--device=cpu", "--ignore-eos", "--json"]


@pytest.fixture
def finished_answers(model):
    return [[greedy(model, tokens(9), 2)], []]


@pytest.fixture
def folder(tmp_path):
    """For the run's temporary files, of which none may be left."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    yield folder
    assert not list(folder.glob("tmp*")) + list(folder.glob("pytorch-error*"))


# ---- With worker 0 in this process -------------------------------------------------------------


def never_ready(index, job):
    time.sleep(200)


@pytest.fixture
def run_until(arguments, folder, monkeypatch):
    """run_until(moment, event, workers): a run that calls event(followers) at that moment."""
    multiprocessing.util.get_temp_dir()  # the fork server's, which outlasts a test
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.5)

    def run(moment, event, workers=2):
        owner, name, call_number = {
            "starting": (followers, "_wait_until_ready", 1),
            "stepping": (parallel.LeaderCache, "compute", 5),
        }[moment]
        if moment == "starting":  # which must not be over before the event
            monkeypatch.setattr(followers, "_follower_main", never_ready)
        original = getattr(owner, name)
        calls = []

        def with_event(*args):
            calls.append(args)
            if len(calls) == call_number:
                children = sorted(
                    multiprocessing.active_children(), key=lambda each: each._identity
                )
                event([psutil.Process(child.pid) for child in children])
            return original(*args)

        monkeypatch.setattr(owner, name, with_event)
        with leading_in_this_process():
            return command("parallel", *arguments, "--workers", workers)

    return run


@pytest.mark.slow
def test_workers_listen_on_loopback_and_a_killed_one_ends_all(run_until, finished_answers):
    earlier = psutil.Process().net_connections()
    sockets = []

    def look_and_kill(others):
        for process in psutil.Process(), *others:
            sockets.extend(each for each in process.net_connections() if each not in earlier)
        others[1].kill()

    result = run_until("stepping", look_and_kill, workers=3)
    assert psutil.CONN_LISTEN in {each.status for each in sockets}
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert_one_message(result, 1, "worker 2 was killed by signal 9")
    assert result.answers == finished_answers


def test_a_worker_that_dies_before_they_meet(run_until):
    result = run_until("starting", lambda others: others[0].kill())
    assert_one_message(result, 1, "worker 1 was killed")


def test_a_followers_own_error_is_told_once(arguments, folder, monkeypatch):
    monkeypatch.setattr(parallel, "run_worker", run_out_of_memory)
    multiprocessing.util.get_temp_dir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with leading_in_this_process():
        result = command("parallel", *arguments, "--workers", 3)
    assert_one_message(result, 1, "worker 2 stopped: no room for rank 2")


def run_out_of_memory(options, place):
    """In a follower's process, where `parallel.run_worker` is still the real one."""
    if place.rank == 2:
        raise OutOfMemory("no room for rank 2")
    parallel.run_worker(options, place)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "stepping"])
def test_ctrl_c_ends_a_run_with_a_frozen_worker(run_until, finished_answers, moment):
    def freeze_and_interrupt(others):
        others[0].suspend()
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()

    result = run_until(moment, freeze_and_interrupt)
    assert_one_message(result, 130, "interrupted")
    assert moment == "starting" or result.answers == finished_answers


# ---- As a shell would run it -------------------------------------------------------------------


@pytest.fixture
def job(arguments, folder):
    job = ShellJob(arguments, folder)
    yield job
    job.close()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "stepping"])
def test_ctrl_c_leaves_nothing_behind(job, finished_answers, moment):
    if moment == "stepping":
        job.wait_for_steps()
    os.killpg(job.leader.pid, signal.SIGINT)
    result = job.result()
    assert_one_message(result, 130, "interrupted")
    assert moment == "starting" or result.answers == finished_answers


@pytest.mark.slow
@pytest.mark.parametrize("event", ["a death", "Ctrl-C"])
def test_the_wait_for_a_worker_that_freezes_while_they_connect_can_end(job, folder, event):
    job.follower.suspend()
    [meeting_place] = folder.glob("tmp*")
    (meeting_place / "1.ready").touch()  # as if it had got that far
    eventually((meeting_place / "store").exists)
    time.sleep(0.5)  # until worker 0 waits inside torch
    if event == "Ctrl-C":
        os.killpg(job.leader.pid, signal.SIGINT)
        assert_one_message(job.result(), 130, "interrupted")
    else:
        job.follower.kill()
        assert_one_message(job.result(), 1, "worker 1 was killed by signal 9")


@pytest.mark.slow
def test_no_worker_outlives_a_killed_leader(arguments, tmp_path):
    with closing(ShellJob(arguments, tmp_path)) as job:
        time.sleep(0.5)  # until the follower has been given its job
        job.leader.kill()
        assert job.result().status == -signal.SIGKILL


# ---- On GPUs -----------------------------------------------------------------------------------


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs and NCCL. `touched` has each GPU on which torch would have made a context."""

    def touching(function):
        def call(device=None):
            pretended.touched.add(device if isinstance(device, int) else device.index or 0)
            return function(device)

        return call

    def allocate(self, function, types, args=(), kwargs=None, plain=Gpu.__torch_function__):
        devices = [x for x in [*args, *(kwargs or {}).values()] if isinstance(x, torch.device)]
        if function is not torch.device:
            self.touched |= {device.index or 0 for device in devices if device.type == "cuda"}
        return plain(self, function, types, args, kwargs)

    monkeypatch.setattr(Gpu, "__torch_function__", allocate)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(dist, name, mock.Mock())
    monkeypatch.setattr(dist, "is_initialized", lambda: dist.init_process_group.called)
    with gpu(memory=4 * 10**9) as pretended, ExitStack() as stack:
        pretended.touched = set()
        answers = {n: touching(getattr(torch.cuda, n)) for n in ("set_device", "mem_get_info")}
        stack.enter_context(mock.patch.multiple(torch.cuda, device_count=lambda: 4, **answers))
        yield pretended


def prepared(tiny, place):
    _, run = parallel.prepare_shard(Options(model=tiny, attention="torch"), place)
    return run


@pytest.mark.parametrize(
    ("device", "rank", "own"), [("auto", 0, 0), ("auto", 1, 1), ("cuda", 1, 1), ("cuda:2", 1, 3)]
)
def test_a_worker_touches_only_its_own_gpu(gpus, model, device, rank, own):
    os.environ.update(
        RANK=str(2 + rank), WORLD_SIZE="4", LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2"
    )
    place = launch.torchrun_place(None, device)
    with launch.connected(place):
        assert prepared(model, place).model
    assert (place.device, place.workers_on_device, gpus.touched) == (f"cuda:{own}", 1, {own})
    assert dist.init_process_group.call_args.args == ("cpu:gloo,cuda:nccl",)


def test_more_workers_than_gpus(gpus):
    with pytest.raises(BadInput, match="a GPU each"):
        launch.leader_place(2, "cuda:3")


@pytest.mark.parametrize(("workers", "nccl"), [(1, True), (2, False)])
def test_gloo_serves_one_worker_and_a_torch_without_nccl(gpus, monkeypatch, workers, nccl):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: nccl)
    place = launch.leader_place(workers, "cuda")
    with launch.connected(place), launch.room_for_nccl(place):
        assert (place.device, gpus.used) == ("cuda:0", 0)
    assert dist.init_process_group.call_args.args == ("gloo",)


def test_the_budget_leaves_room_for_nccl(gpus, tiny, monkeypatch):
    place = launch.leader_place(2, "cuda")
    with_nccl = prepared(tiny, place).kv_memory
    assert gpus.used == 0
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    assert with_nccl == prepared(tiny, place).kv_memory - NCCL_BYTES


def test_a_gpu_with_no_room_for_nccl_gets_one_message(gpus, tiny):
    gpus.take(gpus.memory - NCCL_BYTES // 2)
    assert_one_message(command("parallel", "--model", tiny), 1, "out of memory", "is free")


@pytest.mark.parametrize(("device", "destroyed"), [("cuda", False), ("cpu", True)])
def test_a_failure_does_not_wait_for_nccls_collectives(gpus, device, destroyed):
    """`destroy_process_group` lets them finish, which one without its partner never does."""
    place = launch.leader_place(2, device)
    with pytest.raises(MemoryError), launch.connected(place):
        raise MemoryError
    assert dist.destroy_process_group.called == destroyed
    dist.destroy_process_group.reset_mock()
    with launch.connected(place):
        pass
    assert dist.destroy_process_group.called


def ready_and_idle(index, job):
    job.ready_file(index + 1).touch()
    time.sleep(200)


@pytest.mark.slow
@pytest.mark.parametrize("event", ["a death", "Ctrl-C"])
def test_a_wait_for_the_gpu_is_aborted_and_its_result_is_not_used(gpus, monkeypatch, event):
    """Like CUDA's wait, this one ends only with the abort: no signal goes to its thread."""
    aborted = threading.Event()
    used = []
    monkeypatch.setattr(followers, "_follower_main", ready_and_idle)
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", aborted.set)
    if event == "Ctrl-C":
        ending = pytest.raises(KeyboardInterrupt)
        happen = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    else:
        ending = pytest.raises(ConnectionError, match=r"worker \d was killed by signal 15")
        happen = threading.Timer(0.3, lambda: multiprocessing.active_children()[0].terminate())
    place = launch.leader_place(3, "cuda")
    with (
        leading_in_this_process(),
        ending,
        signals.handled(),
        launch.started_followers(place, print),
    ):
        happen.start()
        used.append(aborted.wait(60))
    assert aborted.is_set() and not used
