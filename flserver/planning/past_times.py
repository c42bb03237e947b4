"""Each client's smoothed past times."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from flserver.results.rows import TaskRow
from flserver.update import Forecast

#: The weight of the newest measurement.
SMOOTHING = 0.5
_PHASES = ("s2c", "compute", "c2s")


class PastTimes:
    """Keeps compute times in seconds, and transfer times in seconds a byte."""

    def __init__(self) -> None:
        self._phases: dict[str, dict[str, float]] = {phase: {} for phase in _PHASES}
        self._measured_once: set[str] = set()

    def learn(self, task: TaskRow) -> None:
        client = task.client
        # A first task also loads the app and its data, so the second replaces its times.
        if client not in self._phases["compute"]:
            self._measured_once.add(client)
        elif client in self._measured_once:
            self._measured_once.remove(client)
            del self._phases["compute"][client]
        for phase, seconds, units in (
            ("s2c", task.s2c_s, task.s2c_bytes),
            ("compute", task.compute_s, 1),
            ("c2s", task.c2s_s, task.c2s_bytes),
        ):
            if seconds is not None and units:
                known, sample = self._phases[phase], seconds / units
                past = known.get(client, sample)
                known[client] = SMOOTHING * sample + (1 - SMOOTHING) * past

    def forecasts(self, downloads: dict[str, int], upload_bytes: int) -> dict[str, Forecast]:
        """A client with no past of its own is taken to be like the others."""
        means = {phase: fmean(known.values()) for phase, known in self._phases.items() if known}

        def expect(phase: str, client: str, units: float) -> float | None:
            return self._phases[phase].get(client, means[phase]) * units if phase in means else None

        return {
            client: Forecast(
                expect("s2c", client, size),
                expect("compute", client, 1),
                expect("c2s", client, upload_bytes),
            )
            for client, size in downloads.items()
        }

    def keep(self, clients: Iterable[str], spare: int = 1000) -> None:
        """Forget absent clients, oldest first, once there are more than `spare` of them."""
        present = set(clients)
        for known in self._phases.values():
            for client in [client for client in known if client not in present][:-spare]:
                del known[client]
                self._measured_once.discard(client)

    def state(self) -> dict[str, Any]:
        phases = {phase: dict(known) for phase, known in self._phases.items()}
        return phases | {"measured_once": sorted(self._measured_once)}

    def restore(self, state: dict[str, Any]) -> None:
        self._phases = {phase: state.get(phase, {}) for phase in _PHASES}
        self._measured_once = set(state.get("measured_once", ()))
