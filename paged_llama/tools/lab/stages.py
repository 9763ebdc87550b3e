"""The two labs and their stages. contracts.py has each stage's text, and checks/ has its tests."""

from dataclasses import dataclass
from pathlib import Path

from paged_llama.tools.lab import contracts
from paged_llama.tools.lab.contracts import Contract

# The sources are found by path. In a student's folder, an import would find the student's file.
PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Stage:
    name: str
    minutes: int  # a rough guess, for someone who has read the guide
    contracts: tuple[Contract, ...] = ()  # the functions to write; none if it extends earlier ones
    sharing: bool = False  # a stage about sharing blocks; the model can run without it


@dataclass(frozen=True)
class Lab:
    name: str
    source: Path  # the finished file, from which the student's is made
    stages: tuple[Stage, ...]
    advice: str  # a comment for the top of the student's file
    entry_point: str  # the function in runner.py that the student's file ends by calling
    run_flags: str  # the script's flags for a run that uses every stage


PAGED = Lab(
    name="paged",
    source=PACKAGE.parent / "llama3-paged.py",
    stages=(
        Stage("blocks needed", minutes=2, contracts=contracts.BLOCKS_NEEDED),
        Stage("allocate and release", minutes=10, contracts=contracts.ALLOCATE_AND_RELEASE),
        Stage("address translation", minutes=3, contracts=contracts.ADDRESS_TRANSLATION),
        Stage("attention through the table", minutes=20, contracts=contracts.ATTENTION),
        Stage("scheduling with preemption", minutes=40, contracts=contracts.SCHEDULING),
        Stage(
            "fork with copy-on-write", minutes=30, contracts=contracts.COPY_ON_WRITE, sharing=True
        ),
        Stage("the prefix cache", minutes=45, contracts=contracts.PREFIX_CACHE, sharing=True),
    ),
    advice="""
        Read all of a stage's contracts first, as a function often comes before its helpers.
        Stage 7 also extends four functions of stage 6, in paragraphs that begin "Stage 7 adds".
        The checks judge behaviour. They never call a function marked "A helper", so you may
        leave it unwritten and do its job elsewhere. You may add functions and attributes.
    """,
    entry_point="main",
    run_flags=(
        "4 --attention torch --samples 2 --temperature 0.8 --num-blocks 12 --max-new-tokens 48"
    ),
)

KERNEL = Lab(
    name="kernel",
    source=PACKAGE / "kernels" / "blockwise.py",
    stages=(
        Stage("one block", minutes=10, contracts=contracts.BLOCKWISE),
        Stage("several blocks", minutes=20),
        Stage("causal, and part-filled", minutes=15),
        Stage("grouped queries", minutes=5),
    ),
    advice="All four stages are one function, `attend`, which grows. The guide has the arithmetic.",
    entry_point="kernel",
    run_flags="1 --max-new-tokens 32",
)

LABS = {lab.name: lab for lab in (PAGED, KERNEL)}
