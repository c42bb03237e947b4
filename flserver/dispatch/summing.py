"""The server's end of a summed upload: common scales and mask keys out, one checked sum back."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from flcommon import arrays
from flcommon.arrays import Arrays
from flcommon.codecs import sums
from flcommon.codecs.header import SCALES, SUM
from flserver.dispatch.dispatcher import INSTANT_S, Held
from flserver.grids.base import Route, TimedGrid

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


def of_like_scale(held: Sequence[Held]) -> list[Held]:
    """The updates that can share scales. One far larger would round all the others to zero."""
    sizes: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for each in held:
        for part in (part for part in each.parts.values() if not part.is_lossless):
            size = each.direct.examples * arrays.norm([part.scales.bounds()])
            sizes[part.name, part.precision][each.direct.client] = size
    too_large: set[str] = set()
    for own in sizes.values():
        most = MOST_SCALE_RATIO * median_low(own.values())
        too_large.update(client for client, size in own.items() if size > most)
    return [each for each in held if each.direct.client not in too_large]


class Summation:
    """One sum of the arrays that these sites hold back, each weighted by its examples."""

    def __init__(self, grid: TimedGrid, held: Sequence[Held], masks: Masks) -> None:
        self._grid, self._masks, self._base = grid, masks, held[0].task.base
        self._held = {each.direct.client: each for each in held}
        self._examples = sum(each.direct.examples for each in held)
        self._shares = {c: each.direct.examples / self._examples for c, each in self._held.items()}
        outlines = [each.parts.values() for each in held]
        self._layout = sums.Layout.common(outlines, list(self._shares.values()))
        self._words = self._layout.zeros(self._base)
        self.summand_bytes = self._words.nbytes
        #: For each client whose summand is in the sum, its reply, which holds its patches.
        self.added: dict[str, RecordDict] = {}
        #: The clients that did not answer in time.
        self.silent: set[str] = set()
        self.came_direct = False

    def fetch(self, route: Route, deadline_s: float) -> None:
        """Ask for the summands, and unmask their sum. Raises ValueError if it is wrong."""
        grid, requests = self._grid, self._requests()
        coding_s = grid.wire_bytes(arrays.size_bytes(self._base)) / CODING_BYTES_PER_S
        direct_s = SLOWDOWN * len(self._held) * route.expected_s
        timeout_s = min(deadline_s, LEAST_WAIT_S + coding_s + direct_s)
        self._masks.prepare(self.summand_bytes)
        replies = grid.send_and_receive(requests.values(), timeout=timeout_s)
        asked = {request.metadata.message_id: client for client, request in requests.items()}
        answers = {reply.metadata.reply_to_message_id: reply for reply in replies}
        self.silent = {asked[key] for key in asked.keys() - answers}
        checksums = {}
        for key in (key for key, reply in answers.items() if reply.has_content()):
            grid.timing(key)
            said: Any = answers[key].content.config_records.get(SUM, {})
            if isinstance(said.get("checksum"), bytes):
                checksums[key] = int.from_bytes(said["checksum"], "little")
        if not checksums:
            return
        for way in (route, None):  # Asking again, direct, also suspends the relays.
            until_s = grid.now() + timeout_s
            total = grid.add_up(list(checksums), self._words, way, timeout_s)
            if grid.now() >= until_s - INSTANT_S:
                self.silent |= {asked[key] for key in checksums.keys() - total.message_ids}
            added = {
                c: answers[key].content for key, c in asked.items() if key in total.message_ids
            }
            words = total.total
            self._masks.remove(words, added)
            grid.charge_merge(words.nbytes)
            if sums.checksum(words) == sum(checksums[key] for key in total.message_ids) % 2**64:
                self._words, self.added, self.came_direct = words, added, not total.relayed
                return
            if not total.relayed:
                break
        raise ValueError("it does not match the sites' checksums")

    def _requests(self) -> dict[str, Message]:
        entries, scales = self._layout.to_wire(self._base)
        requests = {}
        for client, share in self._shares.items():
            config = ConfigRecord(entries | {"key": self._masks.keys[client], "share": share})
            content, task = RecordDict({SUM: config, SCALES: scales}), self._held[client].task
            requests[client] = task.order.as_message(content, task.row.round)
        return requests

    def total(self, given: Arrays) -> Arrays:
        """The sum of examples times trained arrays, where the sites were `given` this model.

        Raises ValueError if it is more than the gate passed.
        """
        terms = [
            term
            for client, reply in self.added.items()
            for term in sums.terms(self._shares[client], self._held[client].parts.values(), reply)
        ]
        total = sums.weighted_model(self._words, self._layout, terms, self._base, given)
        self._grid.charge_codec(sum(self._base[name].nbytes for name in total))
        return {name: np.multiply(a, self._examples, out=a) for name, a in total.items()}
