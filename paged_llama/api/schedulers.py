"""Load and build the class given as `LLM(scheduler_cls=...)`, with a message for each mistake.

rules.py checks the scheduler's behaviour once it runs. cli/schedulers.py loads the class for the
command line's --scheduler.
"""

import pkgutil

from paged_llama import paged
from paged_llama.api.rules import check_scheduler_class
from paged_llama.base.errors import BadInput, first_line
from paged_llama.options import Options


def find_class(given: object) -> type[paged.Scheduler]:
    """Return the scheduler class. `given` is the class or, as in vLLM, a string "module.Class"."""
    if isinstance(given, paged.Scheduler):
        message = f"scheduler_cls takes the class {type(given).__name__}, not an instance of it"
        raise BadInput(message, field="scheduler_cls")
    if isinstance(given, str):
        try:
            given = pkgutil.resolve_name(given)
        except (ImportError, AttributeError, ValueError) as error:
            advice = 'give the class itself, or "module.Class"'
            message = f"cannot import scheduler_cls {given!r} ({first_line(error)}); {advice}"
            raise BadInput(message, field="scheduler_cls") from error
    return check_scheduler_class(given)


def build(
    scheduler_cls: type[paged.Scheduler], blocks: paged.BlockPool, options: Options
) -> paged.Scheduler:
    name = scheduler_cls.__name__
    try:
        scheduler = scheduler_cls(blocks, options.max_batch_tokens, options.max_running)
    except (TypeError, AttributeError) as error:
        arguments = "a BlockManager, max_batch_tokens and max_running"
        message = f"{name} cannot be built from {arguments}: {first_line(error)}"
        raise BadInput(message, field="scheduler_cls") from error
    if not hasattr(scheduler, "waiting"):  # which Scheduler.__init__ sets
        call = "super().__init__(blocks, max_batch_tokens, max_running)"
        raise BadInput(f"{name}.__init__ must call {call}", field="scheduler_cls")
    return scheduler


def check_assignment(name: str) -> None:
    """Refuse `llm.scheduler = ...` and the like. `LLM` and `Engine` call this from `__setattr__`.

    Such an assignment would either have no effect or lose the requests that are already queued.
    """
    if name in ("scheduler", "scheduler_cls"):
        message = "the scheduler is chosen once, with LLM(scheduler_cls=YourClass)"
        raise BadInput(message, field="scheduler_cls")
