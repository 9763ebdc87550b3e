"""Colours and file handling for the plots of `compare` and `simulate`. No display is needed."""

from pathlib import Path
from typing import TYPE_CHECKING

from paged_llama.base.errors import BadInput
from paged_llama.cli.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Figure

EXTENSIONS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
# From Okabe and Ito's palette for colour-blind readers. The plots also use hatches and dashes,
# so that colour is never the only difference.
BLUE = "#0072B2"
SKY = "#56B4E9"
ORANGE = "#E69F00"
RED = "#D55E00"
GREEN = "#009E73"
GREY = "#DDDDDD"


def check_path(path: str | None) -> None:
    """Refuse an unsupported file format. Call this first, so that a long run is not wasted."""
    if path is not None and Path(path).suffix.lower() not in EXTENSIONS:
        raise BadInput(f"--plot must end in one of {', '.join(EXTENSIONS)}, and {path} does not")


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # a slow import, so it waits until a plot is wanted

    return Figure(figsize=(width, height), dpi=100, layout="constrained")


def save(figure: "Figure", path: str) -> None:
    """Write the figure. A failure, such as a full disk, leaves an existing file unchanged."""
    with replacing(path) as temporary:
        figure.savefig(temporary)
