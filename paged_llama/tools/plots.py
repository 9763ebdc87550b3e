"""What the figures of `compare` and `simulate` share. Nothing here needs a display."""

from pathlib import Path
from typing import TYPE_CHECKING

from paged_llama.base.errors import BadInput
from paged_llama.cli.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Figure

ENDINGS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
# From Okabe and Ito's palette for colour-blind readers. Hatches and dashes repeat what they say.
BLUE = "#0072B2"
SKY = "#56B4E9"
ORANGE = "#E69F00"
RED = "#D55E00"
GREEN = "#009E73"
GREY = "#DDDDDD"


def check_path(path: str | None) -> None:
    """Call before the run, so that a format that matplotlib lacks does not waste it."""
    if path is not None and Path(path).suffix.lower() not in ENDINGS:
        raise BadInput(f"--plot must end in one of {', '.join(ENDINGS)}, and {path} does not")


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow, so only for those who ask for a plot

    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def save(figure: "Figure", path: str) -> None:
    """A failure, such as a full disk, leaves an older file of that name as it was."""
    with replacing(path) as draft:
        figure.savefig(draft)
