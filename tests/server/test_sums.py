"""The arithmetic of summed uploads."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from flcommon import flower_internals
from flcommon.codecs import Compression, outline, sums
from flcommon.codecs.blocks import INT4
from flcommon.codecs.header import SUM
from flcommon.codecs.outline import Part, Scales
from flserver.dispatch.dispatcher import Held
from flserver.dispatch.summing import Masks, Summation, of_like_scale
from flserver.grids.base import Route, Sum
from flserver.update import Update
from tests.support.scripted import ScriptedGrid


def summed(values, shares, precision):
    """The decoded sum, and each site's rounding error."""
    like = values[0]
    scales = [Scales.above(np.abs(outline.blocks(each)).max(axis=1)) for each in values]
    layout = sums.Layout.common([[Part("w", precision, each)] for each in scales], shares)
    total, errors = layout.zeros({"w": like}), []
    ((part, lanes, _),) = layout.cut(total, {"w": like})
    for each, share in zip(values, shares, strict=True):
        words = np.zeros_like(total)
        errors.append(sums.encode(each, share, part.scales, lanes, words))
        total += words
    return sums.decode(total, part.scales, lanes, like), errors


@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize("sites", [1, 2, 19, 20, 39, 40, 300])
def test_sites_that_all_send_their_largest_value_do_not_overflow(sites, precision):
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), 777)
    shares = np.random.default_rng(sites).dirichlet(np.ones(sites))
    mean, _ = summed([signs] * sites, shares, precision)
    assert mean == pytest.approx(signs, rel=0.09)


@pytest.mark.parametrize("precision", outline.LOSSLESS)
@pytest.mark.parametrize("sites", [1, 2, 300])
def test_nor_does_a_lossless_sum(sites, precision):
    signs = np.random.default_rng(0).choice([-1, 1], 777).astype(precision)
    scales, lanes = Scales.above(np.ones(4)), sums.Lanes(precision, sites)
    words = np.zeros(lanes.words(777), sums.WORD)
    for _ in range(sites):
        patched = sums.encode_lossless(0 * signs, signs, 1 / sites, scales, lanes, words)
    assert not len(patched)
    assert sums.decode(words, scales, lanes, signs) == pytest.approx(signs, rel=1e-3)


@pytest.mark.parametrize(("sites", "bits"), [(15, 8), (35, 9), (50, 10)])
def test_a_sum_is_about_as_fine_as_int4_and_owes_what_it_rounds_away(sites, bits):
    random = np.random.default_rng(1)
    values = [random.standard_normal(5000, np.float32) for _ in range(sites)]
    true = np.mean(values, axis=0)
    mean, errors = summed(values, [1 / sites] * sites, "int4")
    direct = np.mean([INT4.decode(INT4.encode(each), 5000) for each in values], axis=0)
    assert sums.Lanes("int4", sites).bits == bits
    assert np.std(mean - true) < 1.25 * np.std(direct - true)
    assert mean + np.mean(errors, axis=0) == pytest.approx(true, abs=1e-5)


def test_a_mask_is_uniform_and_differs_by_key_and_place():
    first, again, other = (np.zeros(100_000, sums.WORD) for _ in range(3))
    for words, key in ((first, b"a"), (again, b"a"), (other, b"b")):
        sums.add_mask(words, key * sums.KEY_BYTES)
    assert np.array_equal(first, again)
    assert len(np.unique([first, other])) == 200_000
    assert np.unpackbits(first.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.002)


@pytest.mark.parametrize("made", [0, 7, 8, 50])
def test_masks_that_were_prepared_for_another_size_and_more_sites_come_off(made):
    masks, words = Masks(ScriptedGrid(), "abc"), np.arange(20, dtype=sums.WORD)
    masks.prepare(8 * made)
    for client in "ac":
        sums.add_mask(words, masks.keys[client])
    masks.prepare(words.nbytes)
    masks.remove(words, "ac")
    assert words.tolist() == list(range(20))


def test_the_checksum_adds_up_and_notices_swapped_words():
    a, b = np.random.default_rng(2).integers(0, 2**64, (2, 70_000), np.uint64)
    assert sums.checksum(a + b) == (sums.checksum(a) + sums.checksum(b)) % 2**64
    assert sums.checksum(np.roll(a, 2**15)) != sums.checksum(a)


@pytest.mark.parametrize(
    "damage",
    [
        {"names": ["other"]},
        {"names": 3},
        {"precisions": ["int2"]},
        {"precisions": ["float64"]},
        {"tops": [float("nan")]},
        {"tops": ["1"]},
        {"squares": [-1.0]},
        {"squares": []},
    ],
)
def test_a_damaged_outline_is_refused(damage):
    base = {"w": np.random.default_rng(3).standard_normal((30, 30), np.float32)}
    parts = outline.outline(Compression("int4"), base, {"w": base["w"] * 1.01}, {})
    entries, scales = outline.to_wire(parts)
    assert [part.name for part in outline.from_wire(entries, scales, base)[0]] == ["w"]
    with pytest.raises(ValueError):
        outline.from_wire(entries | damage, scales, base)
    with pytest.raises(ValueError, match="'w'"):
        outline.from_wire(entries, scales[:-1], base)


def held_update(client, change):
    scales = Scales.above(np.abs(outline.blocks(change)).max(axis=1))
    part = Part("w", "int4", scales, float(np.square(change).sum()))
    order = SimpleNamespace(as_message=lambda content, _: Message(content, 2, "train"))
    task = SimpleNamespace(order=order, row=SimpleNamespace(round=1), base={"w": 0 * change})
    return Held(task, {"w": part}, Update(client, {}, {}, 1))


@pytest.mark.parametrize(
    ("places", "values"),
    [([4], [1.0]), ([1, 2], [1.0]), ([1], [np.nan]), ([1], [100.0]), (1, 1.0)],
    ids=["outside", "too few", "NaN", "too large", "no list"],
)
def test_damaged_patches_are_refused(places, values):
    part = Part("w", "float32", Scales.above(np.ones(1)), square=1.0)
    sums.Term(1, part, np.uint8([1]), np.float32([1.0])).check_patches(np.zeros(4))
    with pytest.raises(ValueError, match="'w'"):
        sums.Term(1, part, np.array(places, np.uint8), np.array(values)).check_patches(np.zeros(4))


def test_an_update_that_would_round_the_others_away_stays_out_of_the_sum():
    change = np.random.default_rng(0).standard_normal(1000, np.float32)
    sizes = {"a": 1, "b": 2, "c": 0.5, "d": 4, "huge": 50}
    held = [held_update(client, size * change) for client, size in sizes.items()]
    assert [each.direct.client for each in of_like_scale(held)] == list("abcd")


@pytest.mark.parametrize("withheld", ["checksum", "summand"])
def test_a_site_that_withholds_its_part_of_a_sum_is_given_up_long_before_the_deadline(withheld):
    class Withholding(ScriptedGrid):
        def push_messages(self, messages):
            (request,) = messages
            flower_internals.stamp(request, "id")
            reply = Message(RecordDict({SUM: ConfigRecord({"checksum": b""})}), reply_to=request)
            self._open["id"], self._times["id"] = (3600 * (withheld == "checksum"), reply), None
            return ["id"]

        def add_up(self, message_ids, like, route, timeout_s):
            self.wait(timeout_s)
            return Sum(np.zeros_like(like), frozenset(), relayed=False)

    grid = Withholding()
    summation = Summation(grid, [held_update("a", np.ones(1000, np.float32))], Masks(grid, "a"))
    summation.fetch(Route([], 5), deadline_s=3600)
    assert (summation.added, summation.silent) == ({}, {"a"})
    assert grid.now() == pytest.approx(60 + 4 * 5, abs=0.01)
