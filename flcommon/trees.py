"""The controller's trees as each site's order for one transfer. No I/O."""

import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from flcommon.padding import padded
from flcommon.relay import Branch, Order, Peer
from sdn_protocol import pieces
from sdn_protocol.messages import Tree

#: A piece is a multiple of this, so that it holds whole numbers of any type.
_WORD_BYTES = 8
#: Each member's order by its name, and under None the server's.
Orders = dict[str | None, Order]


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
    trees: Sequence[Tree],
    expected_s: float,
    members: Collection[str],
    relays: Mapping[str, Peer],
    size_bytes: int,
) -> Orders:
    """The orders for one transfer. Empty if no site would have a child."""
    sent_bytes = max(1, padded(size_bytes))
    piece_bytes = (
        int(pieces.piece_bytes(sent_bytes) * size_bytes / sent_bytes) // _WORD_BYTES * _WORD_BYTES
    )
    if not (piece_bytes and trees):
        return {}
    shares = list(itertools.accumulate(tree.share for tree in trees))
    stops = [round(math.ceil(size_bytes / piece_bytes) * share / shares[-1]) for share in shares]
    branches: dict[str | None, list[Branch]] = defaultdict(list)
    for tree, (start, stop) in zip(trees, itertools.pairwise([0, *stops]), strict=True):
        if start == stop:
            continue
        branches[None].append(Branch(start=start, stop=stop))
        for site, parent in prune(tree.parents, members, relays).items():
            above = branches[parent][-1]
            above.children.append(site)
            peer, depth = (relays[parent], above.relays_above + 1) if parent else (None, 0)
            branches[site].append(Branch(start=start, stop=stop, parent=peer, relays_above=depth))
    if not any(branch.parent for own in branches.values() for branch in own):
        return {}
    common = Order(
        transfer=uuid.uuid4().hex,
        size_bytes=size_bytes,
        piece_bytes=piece_bytes,
        expected_s=expected_s,
    )
    return {site: common.model_copy(update={"branches": own}) for site, own in branches.items()}
