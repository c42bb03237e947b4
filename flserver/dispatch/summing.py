"""The server's end of a summed upload: common scales and mask keys out, one checked sum back."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median_low
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import outline, sums
from flcommon.codecs.header import SCALES, SUM
from flcommon.codecs.outline import EXACT
from flcommon.records import to_record
from flserver.dispatch.dispatcher import INSTANT_S, Task
from flserver.grids.base import Route, TimedGrid
from flserver.update import Update

#: A site whose weighted scales are this many times the median's uploads direct.
MOST_SCALE_RATIO = 8
#: A summand is waited for this long, as a site without a connection is. To that come this many
#: times the forecast for each site, since all may go direct, and a slow machine's time to code it.
LEAST_WAIT_S, SLOWDOWN, CODING_BYTES_PER_S = 60.0, 4, 10e6


class Masks:
    """A fresh key for each client, and the sum of their masks, made before it is needed."""

    def __init__(self, grid: TimedGrid, clients: Iterable[str]) -> None:
        self.keys = {client: secrets.token_bytes(sums.KEY_BYTES) for client in clients}
        self._grid, self._total = grid, np.zeros(0, sums.WORD)

    def prepare(self, size_bytes: int) -> None:
        made = len(self._total)
        self._total = np.pad(self._total, (0, max(0, size_bytes // sums.WORD.itemsize - made)))
        self._add(self._total[made:], self.keys, made)

    def remove(self, words: np.ndarray, clients: Iterable[str]) -> None:
        """Take the masks of `clients` out of `words`, for whose size they have been prepared."""
        words -= self._total[: len(words)]
        self._add(words, self.keys.keys() - clients, 0)

    def _add(self, words: np.ndarray, clients: Iterable[str], first: int) -> None:
        for client in clients:
            sums.add_mask(words, self.keys[client], first)
            self._grid.charge_merge(words.nbytes)


def of_like_scale(weights: Mapping[Update, float]) -> dict[Update, float]:
    """The updates that can share scales. One far larger would round all the others to zero."""
    sizes: dict[tuple[str, str], dict[Update, float]] = defaultdict(dict)
    for update, weight in weights.items():
        for part in update.held.values():
            sizes[part.name, part.precision][update] = weight * arrays.norm([part.scales.bounds()])
    fitting = dict(weights)
    for (_, precision), own in sizes.items():
        most = MOST_SCALE_RATIO * median_low(own.values()) if precision != EXACT else math.inf
        fitting = {update: w for update, w in fitting.items() if own.get(update, 0) <= most}
    return fitting


class Summation:
    """One sum of the arrays that these updates' sites hold back, each with its weight."""

    def __init__(self, grid: TimedGrid, weights: Mapping[Update, float], masks: Masks) -> None:
        self._grid, self._masks, self._base = grid, masks, next(iter(weights)).base
        self._total_weight = sum(weights.values())
        self._updates = {update.client: update for update in weights}
        self._shares = {u.client: weight / self._total_weight for u, weight in weights.items()}
        outlines = [update.held.values() for update in weights]
        self._layout = sums.Layout.common(outlines, list(self._shares.values()))
        self._words = self._layout.zeros(self._base)
        self.summand_bytes = self._words.nbytes
        #: The clients whose summands are in the sum, and those that did not answer in time.
        self.added: list[str] = []
        self.silent: list[str] = []
        self.came_direct = False

    def fetch(self, tasks: Mapping[str, Task], route: Route, deadline_s: float) -> None:
        """Ask for the summands, and unmask their sum. Raises ValueError if it is wrong."""
        coding_s = self._grid.wire_bytes(arrays.size_bytes(self._base)) / CODING_BYTES_PER_S
        direct_s = SLOWDOWN * len(self._updates) * route.expected_s
        timeout_s = min(deadline_s, LEAST_WAIT_S + coding_s + direct_s)
        grid, until_s = self._grid, self._grid.now() + timeout_s
        ids = grid.push_messages(self._requests(tasks))
        asked = dict(zip(ids, self._updates, strict=True))
        self._masks.prepare(self.summand_bytes)
        checksums = self._checksums(asked, until_s)
        if not checksums:
            return
        for way in (route, None):  # Asking again, direct, also suspends the relays.
            until_s = grid.now() + timeout_s
            total = grid.add_up(list(checksums), self._words, way, timeout_s)
            if grid.now() >= until_s - INSTANT_S:
                self.silent += [asked[key] for key in checksums if key not in total.message_ids]
            added = [client for key, client in asked.items() if key in total.message_ids]
            words = total.total
            self._masks.remove(words, added)
            grid.charge_merge(words.nbytes)
            if sums.checksum(words) == sum(checksums[key] for key in total.message_ids) % 2**64:
                self._words, self.added, self.came_direct = words, added, not total.relayed
                return
            if not total.relayed:
                break
        raise ValueError("it does not match the sites' checksums")

    def _requests(self, tasks: Mapping[str, Task]) -> list[Message]:
        entries, codes = outline.to_wire(self._layout.parts)
        entries["sizes"] = [self._base[name].size for name in entries["names"]]
        entries["sites"], scales = self._layout.sites, to_record({SCALES: codes})
        requests = []
        for client, share in self._shares.items():
            config = ConfigRecord(entries | {"key": self._masks.keys[client], "share": share})
            content = RecordDict({SUM: config, SCALES: scales})
            requests.append(tasks[client].order.as_message(content, tasks[client].row.round))
        return requests

    def _checksums(self, asked: Mapping[str, str], until_s: float) -> dict[str, int]:
        """Wait for the replies that say that a summand is ready."""
        grid, waiting, checksums = self._grid, dict(asked), {}
        while True:
            for reply in grid.pull_messages(list(waiting)):
                key = reply.metadata.reply_to_message_id
                if waiting.pop(key, None) and reply.has_content():
                    grid.timing(key)
                    said: Any = reply.content.config_records.get(SUM, {})
                    if isinstance(said.get("checksum"), bytes):
                        checksums[key] = int.from_bytes(said["checksum"], "little")
            if not waiting or grid.now() >= until_s - INSTANT_S:
                break
            grid.wait(until_s - grid.now())
        for key, client in waiting.items():
            grid.abandon(key)
            self.silent.append(client)
        return checksums

    def weighted_changes(self) -> Arrays:
        """The sum of weight times change. Raises ValueError if it is more than the gate passed."""
        changes: Arrays = {}
        for part, lanes, words in self._layout.cut(self._words, self._base):
            name, old, is_exact = part.name, self._base[part.name], part.precision == EXACT
            owns = (
                (self._shares[client], own)
                for client in self.added
                if (own := self._updates[client].held.get(name))
                if (own.precision == EXACT) == is_exact
            )
            share = most = 0.0
            for own_share, own in owns:
                share, most = share + own_share, most + own_share * own.most_norm(old)
            mean = sums.decode(words, part.scales, lanes, old)
            if not math.sqrt(arrays.square(mean)) <= most:
                raise ValueError(f"array {name!r} is larger than the sites said")
            if name.endswith(arrays.VARIANCES) and (mean < 0).any():
                raise ValueError(f"array {name!r} holds a negative variance")
            if is_exact and not arrays.is_buffer(name, old):
                mean -= share * old.astype(np.float64)
                # What no site changed must not move by a rounding error.
                mean[np.abs(mean) <= lanes.sites * lanes.steps(part.scales).max()] = 0
                mean = mean.astype(arrays.difference(name, old, old).dtype)
            mean *= self._total_weight
            changes[name] = changes[name] + mean if name in changes else mean
        self._grid.charge_codec(arrays.size_bytes({name: self._base[name] for name in changes}))
        return changes
