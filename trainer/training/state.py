"""How far a run has come. With the arrays, this is a checkpoint."""

from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.jobs.best_metric import Best
from trainer.monitoring.meter import Window


@dataclass(frozen=True)
class Position:
    step: int = 0
    window: Window = field(default_factory=Window)
    best: Best = field(default_factory=Best)
    finished: bool = False  # a callback has ended the run here

    def record(self) -> dict[str, Any]:
        return vars(self) | {"window": self.window.record(), "best": asdict(self.best)}

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Position":
        return cls(record["step"], Window.of(record["window"]), Best(**record["best"]), record["finished"])
