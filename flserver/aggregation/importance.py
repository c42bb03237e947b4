"""Gradient importance: Equations 11 and 12."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean


@dataclass(frozen=True)
class Importance:
    """Each client's last gradient norm, and the smoothed mean of all."""

    mean: float = 1.0
    norms: dict[str, float] = field(default_factory=dict)

    def after(self, norms: Mapping[str, float], delta: float) -> "Importance":
        """Equation 11, for the clients that contributed to a round."""
        if not norms:
            return self
        mean = delta * self.mean + (1 - delta) * fmean(norms.values())
        return Importance(mean, self.norms | dict(norms))

    def weights(self, clients: Iterable[str]) -> dict[str, float]:
        """Equation 12. A client that has not contributed yet weighs 1."""
        return {c: self.norms.get(c, self.mean) / self.mean if self.mean else 1.0 for c in clients}
