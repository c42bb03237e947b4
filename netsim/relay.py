"""The state of one simulated transfer on trees: a download, or a sum of uploads."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from controller.core.relay.pipeline import Edge, forwarded_s, loads, summed_s
from controller.core.sharing import wire_mbit
from sdn_protocol.messages import Tree
from sdn_protocol.pieces import piece_bytes


@dataclass(frozen=True, eq=False)
class HopKey:
    """Names the plain transfer between a client and its parent."""

    edge: Edge


class Relayed:
    """`keys` has the key of each receiver that still waits: clients, or None for the server."""

    def __init__(
        self,
        direction: str,
        keys: dict[str | None, Hashable],
        trees: Sequence[Tree],
        nbytes: int,
        mtu: int,
    ) -> None:
        self.direction, self.keys = direction, keys
        self.mbit, self.piece_mbit = wire_mbit(nbytes, mtu), wire_mbit(piece_bytes(nbytes), mtu)
        self.hops = {HopKey(edge): share * self.mbit for edge, share in loads(trees).items()}
        self.delay_s: dict[Edge, float] = {}
        self.deadline_s = math.inf
        self._trees = trees
        self._sent_s = {key.edge: math.inf for key in self.hops}
        self._due_s: dict[str | None, float] = dict.fromkeys(keys, math.inf)

    @property
    def next_s(self) -> float:
        """When `update` is next needed, unless a hop ends before."""
        return min([self.deadline_s, *(self._due_s[receiver] for receiver in self.keys)])

    def update(self, ended: Sequence[Hashable], now: float) -> list[Hashable]:
        """Take the plain transfers that have just ended, and hand over the keys that are done."""
        if edges := [key.edge for key in ended if isinstance(key, HopKey) and key in self.hops]:
            self._sent_s |= dict.fromkeys(edges, now)
            if self.direction == "s2c":
                self._due_s.update(forwarded_s(self._trees, self._sent_s, self.delay_s).items())
            elif math.inf not in self._sent_s.values():
                self._due_s[None] = summed_s(self._trees, self._sent_s, self.delay_s)
        return [self.keys.pop(one) for one in list(self.keys) if self._due_s[one] <= now]

    def drop(self, key: Hashable) -> bool:
        """Stop waiting for `key`, and return whether that ends the use of the trees."""
        for receiver in [one for one, its in self.keys.items() if its == key]:
            del self.keys[receiver]
            fed = (child for parent, child in self._sent_s if parent == receiver)
            return not self.keys or any(child in self.keys for child in fed)
        return False
