"""--scheduler: finding the class that a user names as FILE.py:Class or MODULE:Class."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from paged_llama import paged
from paged_llama.api.rules import check_scheduler_class
from paged_llama.base.errors import BadInput, first_line


def load_scheduler(name: str) -> type[paged.Scheduler]:
    source, _, class_name = name.rpartition(":")  # the last colon, as C:\ has one too
    if not source or not class_name.isidentifier():
        raise BadInput(f"--scheduler takes FILE.py:Class or MODULE:Class, not {name!r}")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise BadInput(f"--scheduler: there is no file {source}")
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:  # whatever the user's own code raises
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise BadInput(f"--scheduler: cannot import {source} ({reason})") from error
    if not hasattr(module, class_name):
        raise BadInput(f"--scheduler: {source} has no class {class_name}")
    return check_scheduler_class(getattr(module, class_name))


def _import_file(path: Path) -> ModuleType:
    """Import a file under a prefixed name, so that a user's random.py shadows no real module."""
    name = f"user_scheduler_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader, "every .py file has a loader"
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # dataclasses look their module up here
    spec.loader.exec_module(module)
    return module
