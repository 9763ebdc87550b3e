"""llama3-paged.py under a name that `import` accepts. Read that file, not this one."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("llama3-paged")
