"""What a site says of its training loop once it has seen the app's reply."""

import logging

from array_api_compat import array_namespace
from flwr.app import ArrayRecord

from flclient.call import Call
from flclient.replica import Replica
from flcommon import arrays
from flcommon.codecs import lowbit
from flcommon.records import from_array
from flcommon.sync import Declaration

log = logging.getLogger(__name__)


def trained_names(call: Call, given: ArrayRecord, reply: ArrayRecord) -> frozenset[str]:
    """The arrays that the loop trains and the reply carries."""
    names = frozenset(n for n in call.trained if n in reply and reply[n].shape == given[n].shape)
    if call.steps and not names:
        log.warning("synchronize does nothing: the loop trains no array by a name in the reply")
    return names


def keep_changes(
    call: Call, replica: Replica, given: ArrayRecord, reply: ArrayRecord, kept: frozenset[str]
) -> Declaration:
    """Move the trained arrays, and those `kept` before, out of `reply` and into the drift.

    The drift is taken from the reply, so whatever the app or a mod did to the weights is in it.
    """
    trained = trained_names(call, given, reply)
    if not trained | kept:
        return Declaration()
    fitting = [name for name in reply if name in given and reply[name].shape == given[name].shape]
    same = {n for n in fitting if reply[n].data == given[n].data}
    unchanged = frozenset(
        n for n in same - kept if not arrays.is_buffer(n, from_array(given[n], False))
    )
    trained -= unchanged
    tied = {
        name: first
        for name, first in call.trained.items()
        if name != first and {name, first} <= trained
        if given[name] == given[first] and reply[name] == reply[first]
    }
    pauses, drifts = bool(call.steps) and not call.has_mods, {}
    for name in (n for n in fitting if n in trained | kept and n not in tied):
        last = call.copies.pop(name, None)
        start = replica.global_weights(name, last)
        values = lowbit.beside(start, from_array(reply[name]))
        xp = array_namespace(start)
        pauses = pauses and (name in same if last is None else bool(xp.all(values == last)))
        drifts[name] = xp.asarray(values - start + replica.take_lag(name))
        if not xp.all(xp.isfinite(drifts[name])):  # The server is to see it, and say so.
            return Declaration(trained=trained)
    declaration = Declaration(
        trained=trained,
        steps=call.steps,
        kept=frozenset(drifts),
        tied=tied,
        unchanged=unchanged,
        pauses=pauses,
    )
    for name in declaration.left_out:
        del reply[name]
    replica.drift, replica.tied = drifts, tied
    return declaration
