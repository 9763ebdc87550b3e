"""The paged script's engine, as peers.py runs the others:   python ours.py OPTIONS.json

It runs the checkout that PYTHONPATH names, so that two versions can be compared.
"""

import json
import sys
from pathlib import Path

from paged_llama import paged
from paged_llama.cli import driver
from paged_llama.options import Options
from paged_llama.run import prepare


def main() -> None:
    options = json.loads(Path(sys.argv[1]).read_text())
    prepared = prepare(Options(**options))
    for _ in sys.stdin:
        run = prepared.again()  # with an empty cache, so that no prompt is found in it
        driver.drive(run, paged.generate, progress=False)
        answers = [request.outputs[0].token_ids for request in run.requests]
        print(json.dumps({"seconds": run.stats.seconds, "answers": answers}), flush=True)


if __name__ == "__main__":
    main()
