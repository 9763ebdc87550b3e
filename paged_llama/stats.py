"""The figures of a run, gathered one step at a time."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """Memory is counted in slots: one slot holds one token's keys and values in every layer."""

    steps: int = 0
    seconds: float = 0.0
    preemptions: int = 0
    peak_running: int = 0
    peak_held: int = 0
    # The latest step.
    running: int = 0
    held: int = 0
    empty: int = 0
    # Summed over the steps.
    total_held: int = 0
    total_empty: int = 0
    total_saved: int = 0
    # What a lesson adds: fields for the JSON's "stats", and lines for the summary.
    extra: dict[str, int | float] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def record(self, running: int, held: int, empty: int, saved: int = 0) -> None:
        """One step: slots set aside, those of them with no token, and slots spared by sharing."""
        self.steps += 1
        self.running, self.held, self.empty = running, held, empty
        self.peak_running = max(self.peak_running, running)
        self.peak_held = max(self.peak_held, held)
        self.total_held += held
        self.total_empty += empty
        self.total_saved += saved

    @property
    def fragmented_fraction(self) -> float:
        return self.total_empty / max(self.total_held, 1)

    @property
    def saved_fraction(self) -> float:
        """Memory that sharing saved, as a share of what would be needed without it."""
        return self.total_saved / max(self.total_held + self.total_saved, 1)
