"""The controller's trees as each site's order for one transfer. No I/O."""

import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping

from flcommon.padding import padded
from flcommon.relay import Branch, Order, Peer
from flserver.grids.base import Route
from sdn_protocol import pieces

#: A piece is a multiple of this, so that it holds whole numbers of any type.
_WORD_BYTES = 8


def prune(
    parents: Mapping[str, str | None], members: Collection[str], relays: Collection[str]
) -> dict[str, str | None]:
    """A tree over `members`, in which each gets its nearest ancestor among `relays`."""
    nearest: dict[str | None, str | None] = {None: None}
    for site, parent in parents.items():
        nearest[site] = site if site in relays and site in members else nearest[parent]
    outside = dict.fromkeys(site for site in members if site not in parents)
    return {site: nearest[parent] for site, parent in parents.items() if site in members} | outside


def orders(
    route: Route, members: Collection[str], relays: Mapping[str, Peer], size_bytes: int
) -> dict[str | None, Order]:
    """Each member's order, and under None the server's. Empty if no site would have a child."""
    sent_bytes = max(1, padded(size_bytes))
    piece_bytes = (
        int(pieces.piece_bytes(sent_bytes) * size_bytes / sent_bytes) // _WORD_BYTES * _WORD_BYTES
    )
    if not (piece_bytes and route.trees):
        return {}
    shares = list(itertools.accumulate(tree.share for tree in route.trees))
    stops = [round(math.ceil(size_bytes / piece_bytes) * share / shares[-1]) for share in shares]
    branches: dict[str | None, list[Branch]] = defaultdict(list)
    for tree, (start, stop) in zip(route.trees, itertools.pairwise([0, *stops]), strict=True):
        if start < stop:
            parents = prune(tree.parents, members, relays)
            for site, branch in _branches(parents, relays, start, stop).items():
                branches[site].append(branch)
    if not any(branch.parent for own in branches.values() for branch in own):
        return {}
    common = Order(
        transfer=uuid.uuid4().hex,
        size_bytes=size_bytes,
        piece_bytes=piece_bytes,
        expected_s=route.expected_s,
    )
    return {site: common.model_copy(update={"branches": own}) for site, own in branches.items()}


def _branches(
    parents: Mapping[str, str | None], relays: Mapping[str, Peer], start: int, stop: int
) -> dict[str | None, Branch]:
    branches: dict[str | None, Branch] = {None: Branch(start=start, stop=stop)}
    for site, parent in parents.items():
        branches[parent].children.append(site)
        branches[site] = Branch(
            start=start,
            stop=stop,
            parent=relays[parent] if parent else None,
            relays_above=branches[parent].relays_above + 1 if parent else 0,
        )
    return branches
