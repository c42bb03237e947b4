"""The metric by which runs are judged: the accuracy, unless a run monitored another."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Monitored:
    name: str = "accuracy"
    #: -1 if lower is better.
    sign: int = 1

    @property
    def is_accuracy(self) -> bool:
        """Only an accuracy is known to be a share, and is shown in percent."""
        return self.name == "accuracy"

    @property
    def title(self) -> str:
        return "Accuracy" if self.is_accuracy else self.name

    @property
    def scale(self) -> int:
        """From a value to the number that is shown."""
        return 100 if self.is_accuracy else 1

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.is_accuracy else f"{self.name} {value:.4g}"
