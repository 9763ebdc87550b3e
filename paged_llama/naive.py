"""llama3-naive.py under a name that `import` accepts. Type checkers read the script instead."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("llama3-naive")
