"""python -m paged_llama LESSON: each lesson is the `main` of its file under extras/."""

import importlib
import sys
from typing import NoReturn

from paged_llama import arguments, cli


def main() -> NoReturn:
    with cli.guard():
        lesson, options = arguments.parse_lesson()
        sys.exit(importlib.import_module(f"paged_llama.extras.{lesson}").main(options))


if __name__ == "__main__":
    main()
