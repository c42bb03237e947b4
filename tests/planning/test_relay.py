"""The trees that the planner offers, and when it offers none."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from pytest import approx

from controller.core.sharing import wire_mbit
from sdn_protocol.messages import EstimateReply, ReportRequest, Tree
from tests.support.planning import SERVER, plan, planner, report, request, snapshot, snapshots

SIZE = 12_500_000
LINK_S = wire_mbit(SIZE) / 100  # one copy on one link
LINE = list(pairwise(range(1, 10)))
RING = [*LINE, (9, 1)]
SITES = {f"c{switch}": switch for switch in range(2, 10)}


def relay(sites=SITES, **fields):
    usual = {"members": list(sites), "relays": list(sites)}
    return usual | {"download_bytes": SIZE, "summand_bytes": SIZE} | fields


def ask(network, sites=SITES, using=None, asked=None, **fields):
    asked = relay(sites, **asked or {})
    return plan(using or planner("tuned"), network, sites, relay=asked, stagger=True, **fields)


def test_a_line_becomes_a_chain_that_takes_about_one_copys_time():
    offer = ask(snapshot(LINE)).relay
    chain = {"c2": None} | {child: parent for parent, child in pairwise(SITES)}
    assert offer.download == offer.upload == [Tree(share=1, parents=chain)]
    assert LINK_S < offer.download_s < 1.1 * LINK_S
    assert offer.upload_s == approx(offer.download_s + 0.032)  # one more round trip over 8 links
    assert offer.direct_exchange_s > 8 * LINK_S


def test_a_ring_carries_half_each_way_round():
    offer = ask(snapshot(RING)).relay
    assert [tree.share for tree in offer.download] == [0.5, 0.5]
    assert offer.download_s == approx(LINK_S / 2, rel=0.2)


def test_shares_follow_what_background_leaves_in_each_direction():
    offer = ask(snapshot(RING, {(1, 2): {"used_mbps": 67}})).relay
    through = [
        sum(tree.share for tree in trees if tree.parents["c2"] is None)
        for trees in (offer.download, offer.upload)
    ]
    assert through == [0.25, 0.5]


def test_a_hop_across_several_links_full_of_tcp_carries_less():
    def share_and_time(crowded):
        ring = [(1, 10), (10, 11), (11, 2), *RING[1:]]
        states = {link: {"used_mbps": 90, "tcp_mbps": 90} for link in ring[:crowded]}
        offer = ask(
            snapshot(ring, states), asked={"download_bytes": 8 * SIZE}, model_bytes=8 * SIZE
        ).relay
        through = sum(tree.share for tree in offer.download if tree.parents["c2"] is None)
        return through, offer.download_s / (8 * LINK_S)

    assert share_and_time(1)[1] == approx(0.75, abs=0.03)  # Two or three eighths are as quick.
    assert share_and_time(3) == approx((0.125, 0.875), abs=0.03)


def test_a_site_that_accepts_nobody_is_a_leaf():
    offer = ask(snapshot(LINE), asked={"relays": ["c3", "c5", "c7"]}).relay
    assert {p for tree in offer.download for p in tree.parents.values()} == {None, "c3", "c5", "c7"}
    assert offer.download[0].parents["c9"] == "c7"


def test_busy_clients_and_those_not_named_stay_out():
    using = planner("tuned")
    first = ask(snapshot(LINE), using=using)
    asked = {"members": list(SITES)[:-1]}
    second = ask(snapshot(LINE), using=using, asked=asked, busy=["c3"], round=2)
    assert SITES.keys() - second.relay.estimates.keys() == {"c3", "c9"}
    assert second.paths["c3"] == first.paths["c3"]


def test_no_trees_where_they_do_not_pay():
    spokes = [(1, switch) for switch in SITES.values()]
    assert ask(snapshot(spokes)).relay is None
    assert ask(snapshot(LINE), asked={"relays": []}).relay is None
    assert ask(snapshot(LINE, {(8, 9): {"capacity_mbps": 1}})).relay is None
    assert ask(snapshot(LINE), compute_s=dict.fromkeys(SITES, 1000)).relay is None
    tiny = {"download_bytes": 1000, "summand_bytes": 1000}
    assert ask(snapshot(LINE), asked=tiny, model_bytes=1000).relay is None


def test_a_summand_far_wider_than_an_update_goes_direct():
    offer = ask(snapshot(LINE), upload_bytes=SIZE // 20).relay
    assert offer.download
    assert not offer.upload


def test_gateways_spare_the_servers_access_link_once_it_has_shown_itself():
    mesh, using = snapshot(combinations(range(1, 10), 2), tunnel=True), planner("tuned")
    assert ask(mesh, using=using).relay is None
    report(using, 1, **dict.fromkeys(SITES, (8 * LINK_S, 8 * LINK_S)))
    offer = ask(mesh, using=using, round=2).relay
    copies = sum(tree.share * list(tree.parents.values()).count(None) for tree in offer.download)
    assert copies == 1
    assert LINK_S < offer.download_s < 1.3 * LINK_S


def test_slow_relays_turn_trees_off_for_a_while_and_leave_the_direct_estimates_alone():
    using, network = planner("tuned"), snapshot(LINE)
    first = ask(network, using=using)
    for _ in range(2):
        using.report(ReportRequest(round=1, measurements={}, relayed_s=(10 * LINK_S,) * 2))
    restarted = planner("tuned")
    restarted.restore(using.state())
    replies = [ask(network, using=restarted) for _ in range(80)]
    assert [reply.relay is None for reply in (replies[0], replies[-1])] == [True, False]
    assert replies[0].estimates == first.estimates


def test_a_tree_with_a_loop_is_refused():
    with pytest.raises(ValidationError, match="before its parent"):
        Tree(share=1, parents={"a": "b", "b": "a"})
    with pytest.raises(ValidationError, match="relay names 'stranger'"):
        request(SITES, relay=relay(relays=["stranger"]))


@settings(max_examples=60, deadline=None)
@given(snapshots(), st.lists(st.integers(1, 7), min_size=4, max_size=8), st.integers(1, 255))
def test_on_any_network_trees_span_the_members_over_paths_that_exist(network, switches, mask):
    sites = {f"c{n}": switch for n, switch in enumerate(switches)}
    relays = [client for n, client in enumerate(sites) if mask >> n & 1]
    # Small relayed sizes, so that trees nearly always win.
    sizes = {"download_bytes": 10**6, "summand_bytes": 10**6}
    reply = ask(network, sites, asked={"relays": relays, **sizes}, model_bytes=10**9)
    EstimateReply.model_validate_json(reply.model_dump_json())
    if reply.relay is None:
        return
    addresses = {None: SERVER} | request(sites).clients
    paths = {(src, dst): path for src, dst, path in reply.relay.paths}
    links = {(link.src, link.dst) for link in network.links}
    for way, step, trees in (("s2c", 1, reply.relay.download), ("c2s", -1, reply.relay.upload)):
        assert sum(tree.share for tree in trees) in (0, approx(1))
        for tree in trees:
            assert tree.parents.keys() == reply.estimates.keys()
            for child, parent in tree.parents.items():
                src, dst = (addresses[parent], addresses[child])[::step]
                path = paths[src, dst]
                assert (path[0], path[-1]) == (network.hosts[src], network.hosts[dst])
                assert links.issuperset(pairwise(path))
                assert parent in relays or path == getattr(reply.paths[child], way)
