"""When a transfer on trees ends, given when each connection has sent its part.

Sites pass pieces on as they come, so all connections run at once. A hop ends no sooner than those
that feed it, and adds the delay of one piece. The planner and the simulator both use this.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sdn_protocol.messages import Tree

Edge = tuple[str | None, str]  # parent, which is None for the server, and child
Times = Mapping[Edge, float]


def loads(trees: Sequence[Tree]) -> dict[Edge, float]:
    """The share of the bytes that each connection carries. Trees with the same edge share one."""
    shares: dict[Edge, float] = defaultdict(float)
    for tree in trees:
        for child, parent in tree.parents.items():
            shares[parent, child] += tree.share
    return shares


def forwarded_s(trees: Sequence[Tree], sent_s: Times, delay_s: Times) -> dict[str, float]:
    """When each client has the whole download."""
    whole_s = dict.fromkeys(trees[0].parents, 0.0)
    for tree in trees:
        first_s: dict[str | None, float] = {None: 0.0}
        last_s = first_s.copy()
        for child, parent in tree.parents.items():
            hop_s = delay_s[parent, child]
            first_s[child] = first_s[parent] + hop_s
            last_s[child] = max(first_s[parent] + sent_s[parent, child], last_s[parent] + hop_s)
            whole_s[child] = max(whole_s[child], last_s[child])
    return whole_s


def summed_s(trees: Sequence[Tree], sent_s: Times, delay_s: Times) -> float:
    """When the server has the whole sum."""
    whole_s = 0.0
    for tree in trees:
        first_s: dict[str | None, float] = defaultdict(float)
        last_s = first_s.copy()
        for child, parent in reversed(tree.parents.items()):
            hop_s = delay_s[parent, child]
            end_s = max(first_s[child] + sent_s[parent, child], last_s[child] + hop_s)
            first_s[parent] = max(first_s[parent], first_s[child] + hop_s)
            last_s[parent] = max(last_s[parent], end_s)
        whole_s = max(whole_s, last_s[None])
    return whole_s
