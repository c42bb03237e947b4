"""The capacity and the delay that a link's attributes state, in whatever unit."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from hybridflow_utils.errors import InputError

Kind = Literal["capacity", "latency", "length"]

FIBRE_KM_PER_MS = 200.0
EARTH_RADIUS_KM = 6371.0

UNITS: dict[str, tuple[Kind, float]] = {
    **{
        prefix + spelling: ("capacity", mbps)
        for prefix, mbps in {"": 1e-6, "k": 1e-3, "m": 1.0, "g": 1e3, "t": 1e6}.items()
        for spelling in ("bps", "bit/s", "b/s", "bit")
    },
    **{unit: ("latency", ms) for unit, ms in {"us": 1e-3, "ms": 1.0, "s": 1e3}.items()},
    **{unit: ("length", km) for unit, km in {"m": 1e-3, "km": 1.0, "mi": 1.609344}.items()},
}
"""Each unit's kind, and its size in Mbit/s, ms or km."""

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("capacity", "bandwidth", "bw", "speed", "rate", "throughput"), "capacity"),
    **dict.fromkeys(("latency", "delay"), "latency"),
    **dict.fromkeys(("length", "distance", "dist"), "length"),
}
_EXAMPLES = {"capacity": "bit/s, Mbit/s or Gbit/s", "latency": "ms or s", "length": "km, m or mi"}
_NAME = re.compile(rf"(?:link[\W_]*)?({'|'.join(_KINDS)})(?:[\W_]+([a-z/]+)\W*)?", re.IGNORECASE)
_VALUE = re.compile(r"(.*\d)\s*([a-z/]+)", re.IGNORECASE)


class Stated(NamedTuple):
    """A value in Mbit/s, ms or km, and the attribute or the key that it comes from."""

    value: float
    source: str


def unit(name: str) -> tuple[Kind, float] | None:
    """Look up a unit in any letter case. `MB/s` counts bytes, so it is none of these."""
    return None if re.search("B(ps|/s)", name) else UNITS.get(name.strip().lower())


def number(text: Any) -> float:
    """Read a finite number, which may have a decimal comma where that cannot group thousands."""
    plain = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", str(text).strip())
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", plain):
        whole, decimal = plain.replace(",", ""), plain.replace(",", ".")
        raise InputError(f"'{plain}' is ambiguous; write {whole} or {decimal}")
    try:
        value = float(plain.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or value < 0:
        raise InputError(f"should be a number that is not negative, not {plain!r:.40}")
    return value


def stated(kind: Kind, attributes: Mapping[str, Any], units: Mapping[str, str]) -> Stated | None:
    """The first attribute of this kind. Its unit is in its value, in `units` or in its name."""
    names = [name for name in attributes if _meaning(name, units)[0] == kind]
    for name in sorted(names, key=lambda name: _rank(name, units)):
        value, in_name = attributes[name], _meaning(name, units)[1]
        if name == "LinkSpeed" and "LinkSpeedUnits" in attributes:  # The Topology Zoo's K, M or G.
            in_name = f"{attributes['LinkSpeedUnits']}bit/s"
        if value is None or not str(value).strip():
            continue
        match = _VALUE.fullmatch(str(value).strip())
        value, spelt = match.groups() if match else (value, in_name)
        if not spelt:
            raise InputError(
                f"'{name}' has no unit; give it ({_EXAMPLES[kind]}) as network.units.{name}, or "
                f"set network.{'capacity_mbps' if kind == 'capacity' else 'latency_ms'}"
            )
        found = unit(spelt)
        if found is None or found[0] != kind:
            raise InputError(f"{name}: '{spelt}' is not a unit such as {_EXAMPLES[kind]}")
        try:
            return Stated(float(f"{number(value) * found[1]:.12g}"), name)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return None


def great_circle_km(a: tuple[float, float], b: tuple[float, float]) -> float:
    """The distance between two pairs of longitude and latitude, by the haversine formula."""
    (x1, y1), (x2, y2) = map(math.radians, a), map(math.radians, b)
    half = math.sin((y2 - y1) / 2) ** 2 + math.cos(y1) * math.cos(y2) * math.sin((x2 - x1) / 2) ** 2
    return 2 * EARTH_RADIUS_KM * math.asin(math.sqrt(min(half, 1.0)))


def _meaning(name: str, units: Mapping[str, str]) -> tuple[Kind | None, str | None]:
    """The kind and the unit that an attribute's name stands for."""
    if name in units:
        return UNITS[units[name].strip().lower()][0], units[name]
    if name == "LinkSpeedRaw":
        return "capacity", "bit/s"
    match = _NAME.fullmatch(name.strip())
    if match is None:
        return None, None
    in_name = match[2] and (match[2].lower() if name.isupper() else match[2])
    return _KINDS[match[1].lower()], in_name


def _rank(name: str, units: Mapping[str, str]) -> tuple[bool, bool]:
    """The user's choice goes first, then a name with a known unit."""
    return name not in units, unit(_meaning(name, units)[1] or "") is None
