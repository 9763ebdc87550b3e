"""`LLM`: the Python interface for notebooks and programs, with the same names as vLLM's.

Each call to `generate`, `chat` or `stream` queues its prompts in one shared `Engine` (engine.py)
and steps the engine until they are answered. A `Call` (outputs.py) collects that call's results.
"""

import inspect
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, cast

from tqdm import tqdm

from paged_llama import paged
from paged_llama.api import inputs, schedulers
from paged_llama.api.engine import Engine
from paged_llama.api.inputs import Input
from paged_llama.api.keywords import errors_in_keywords
from paged_llama.api.outputs import Call, CompletionOutput, RequestOutput, snapshot
from paged_llama.base import limits
from paged_llama.base.errors import BadInput
from paged_llama.base.units import parse_size
from paged_llama.options import Options, default_model
from paged_llama.run import prepare
from paged_llama.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]

Conversation = Sequence[Mapping[str, object]]
Params = SamplingParams | Sequence[SamplingParams] | None
# Whether to show a progress bar (None: only on a terminal), or a tqdm-like function that makes one.
UseTqdm = bool | None | Callable[..., "tqdm[NoReturn]"]

# As in vLLM. The rest of a GPU is left for other work, such as a second LLM in a notebook.
DEFAULT_GPU_MEMORY_UTILIZATION = 0.9
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM accepts these names


class LLM:
    """A model and one pool of blocks, whose prefix cache lasts from call to call.

    docs/python.md describes the keywords. In vLLM, `enforce_eager` turns CUDA graphs off. It has
    no effect here, because this engine never uses them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        dtype: str = "auto",
        quantization: str | None = None,
        device: str = "auto",
        attention: str = "auto",
        kv_memory: int | str | None = None,
        gpu_memory_utilization: float | None = None,
        num_blocks: int | None = None,
        block_size: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = Options.max_running,
        max_num_batched_tokens: int = Options.max_batch_tokens,
        enable_prefix_caching: bool = True,
        enforce_eager: bool = False,
        scheduler_cls: type[paged.Scheduler] | str | None = None,
        seed: int = 0,
        **unknown: NoReturn,
    ) -> None:
        _refuse_unknown_keywords(unknown)
        dtype = str(dtype).removeprefix("torch.")
        if gpu_memory_utilization is None and kv_memory is None and num_blocks is None:
            gpu_memory_utilization = DEFAULT_GPU_MEMORY_UTILIZATION
        if scheduler_cls is not None:
            scheduler_cls = schedulers.find_class(scheduler_cls)

        with errors_in_keywords():
            options = Options(
                model=default_model() if model is None else os.fspath(model),
                dtype=_DTYPE_ALIASES.get(dtype, dtype),
                quantization=quantization,
                device=str(device),
                attention=attention,
                kv_memory=parse_size(kv_memory) if isinstance(kv_memory, str) else kv_memory,
                gpu_memory_utilization=gpu_memory_utilization,
                num_blocks=num_blocks,
                block_size=block_size,
                max_seq_len=max_model_len,
                max_running=max_num_seqs,
                max_batch_tokens=max_num_batched_tokens,
                prefix_cache=enable_prefix_caching,
            )
            run = prepare(options, with_prompts=False)
            self.engine = Engine(run, cast(int, inputs.to_builtin(seed)), scheduler_cls)
        self._calls: set[Call] = set()  # the calls in progress, including paused streams

    def __setattr__(self, name: str, value: object) -> None:
        schedulers.check_assignment(name)
        super().__setattr__(name, value)

    @property
    def blocks(self) -> paged.BlockManager:
        return self.engine.blocks

    def reset_prefix_cache(self) -> None:
        """Start again from an empty pool."""
        self.engine.reset_prefix_cache()

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings for a call with no `sampling_params`, from generation_config.json."""
        return self.engine.default_params()

    def generate(
        self,
        prompts: Input | Iterable[Input],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
    ) -> list[RequestOutput]:
        """Continue each prompt as it stands, with no chat template."""
        call = self._prepare_call(prompts, sampling_params)
        with _progress_bar(use_tqdm, len(call.results)) as bar, self._running(call):
            while call.unfinished_answers:
                finished = [result for result in self._advance(call) if result.finished]
                if finished:
                    bar.update(len(finished))
        return list(call.results.values())

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them, through the chat template."""
        prompts = [
            {"messages": turns, "chat_template_kwargs": chat_template_kwargs}
            for turns in inputs.list_conversations(messages)
        ]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self, prompts: Input | Iterable[Input], sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """Like `generate`, but yields a request's result so far whenever it gains a token."""
        stream = self._stream(self._prepare_call(prompts, sampling_params))
        # Run the generator to its `yield None`. The requests are then queued, and closing or
        # dropping the generator aborts them, even if the caller never reads from it.
        next(stream)
        return cast(Generator[RequestOutput, None, None], stream)

    def _stream(self, call: Call) -> Generator[RequestOutput | None, None, None]:
        with self._running(call):
            yield None
            while call.unfinished_answers:
                for result in self._advance(call):
                    yield snapshot(result)

    def _prepare_call(self, prompts: Input | Iterable[Input], sampling_params: Params) -> Call:
        """Check every prompt before generating, so that a bad prompt cannot waste finished work."""
        prompt_list = inputs.list_prompts(prompts)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params_list = _params_per_prompt(sampling_params, len(prompt_list))
        requests = [
            self.engine.prepare(prompt, params_list[index], number=index + 1)
            for index, prompt in enumerate(prompt_list)
        ]
        return Call(requests)

    @contextmanager
    def _running(self, call: Call) -> Iterator[None]:
        """Queue the call's requests. On exit, even by an exception, abort any that remain."""
        try:
            self._calls.add(call)
            for request in call.results:
                self.engine.add(request)
            yield
        finally:
            self.engine.abort(*call.results)
            self._calls.discard(call)

    def _advance(self, call: Call) -> list[RequestOutput]:
        """Step the engine until this call has a new token, and return the results that changed."""
        while not call.unread_steps:
            if not self.engine.busy:
                raise RuntimeError(
                    "an unfinished request is no longer in the scheduler: it was aborted, "
                    "the scheduler dropped it, or it was lost to an interrupt"
                )
            with errors_in_keywords():
                gains = self.engine.step()
            # Loop over a copy: the garbage collector may close a stream, which changes the set.
            for open_call in list(self._calls):
                open_call.receive_step(gains)
        return call.read_step()


def _params_per_prompt(given: object, num_prompts: int) -> list[SamplingParams]:
    """Return a SamplingParams for each prompt. `given` is one for all prompts, or a list."""
    params: list[Any] = list(given) if isinstance(given, Iterable) else [given] * num_prompts
    if len(params) != num_prompts or not all(isinstance(item, SamplingParams) for item in params):
        raise BadInput("give one SamplingParams, or a list with one for each prompt")
    if sum(item.n for item in params) > limits.MAX_SEQUENCES:
        raise BadInput(f"one call may ask for at most {limits.MAX_SEQUENCES:,} answers")
    return params


def _progress_bar(use_tqdm: UseTqdm, num_prompts: int) -> "tqdm[NoReturn]":
    if callable(use_tqdm):
        return use_tqdm(total=num_prompts, desc="Processed prompts")
    disable = None if use_tqdm is None else not use_tqdm  # with None, tqdm looks for a terminal
    return tqdm(total=num_prompts, desc="Processed prompts", disable=disable)


def _refuse_unknown_keywords(unknown: Mapping[str, object]) -> None:
    """Code written for vLLM may pass keywords that `LLM` lacks, so list the supported ones."""
    if unknown:
        known = ", ".join(inspect.getfullargspec(LLM.__init__).kwonlyargs)
        raise BadInput(f"LLM has no keyword {', '.join(unknown)}. It takes model, {known}")
