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
    names = [name for name in call.weights if name in given and name in reply]
    if call.steps and not names:
        log.warning("synchronize does nothing: the loop trains no array by a name in the reply")
    alike = (n for n in names if given[n].shape == reply[n].shape == call.weights[n].shape)
    return frozenset(name for name in alike if "float" in given[name].dtype)


def note_weights(call: Call, replica: Replica, given: ArrayRecord) -> None:
    """As a loop ends: keep its weights' drift, to see whether the reply has these very weights."""
    for name in given.keys() & call.weights.keys() - _ties(call, given).keys():
        if (weights := call.weights[name]).shape == given[name].shape:
            replica.drift[name] = weights - replica.global_weights(name, weights)


def keep_changes(
    call: Call, replica: Replica, given: ArrayRecord, reply: ArrayRecord, kept: frozenset[str]
) -> Declaration:
    """Move the trained arrays, and those `kept` before, out of `reply` and into the drift.

    The drift is taken from the reply, so whatever the app or a mod did to the weights is in it.
    """
    trained, noted, replica.drift = trained_names(call, given, reply), replica.drift, {}
    if not trained | kept:
        return Declaration()
    fitting = [name for name in reply if name in given and reply[name].shape == given[name].shape]
    same = {n for n in fitting if reply[n].data == given[n].data and n not in kept}
    unchanged = frozenset(n for n in same if not arrays.is_buffer(n, from_array(given[n], False)))
    trained -= unchanged
    names = [name for name in fitting if name in trained | kept]
    tied = {name: first for name, first in _ties(call, given).items() if {name, first} <= trained}
    pauses = bool(call.steps) and not call.has_mods
    for name in (name for name in names if name not in tied):
        values, start = from_array(reply[name]), replica.global_weights(name)
        if name in replica.outdated:
            drift = lowbit.beside(start, values - from_array(given[name]))
        else:
            drift = lowbit.beside(start, values) - start
        xp = array_namespace(drift)
        if not xp.all(xp.isfinite(drift)):  # The server is to see it, and say so.
            return Declaration(trained=trained)
        pauses = pauses and bool(xp.all(drift == noted.pop(name, 0)))
        replica.drift[name] = xp.asarray(drift)
    declaration = Declaration(
        trained=trained,
        steps=call.steps,
        kept=frozenset(replica.drift),
        tied=tied,
        unchanged=unchanged,
        pauses=pauses,
    )
    for name in declaration.left_out:
        del reply[name]
    replica.tied = tied
    return declaration


def _ties(call: Call, given: ArrayRecord) -> dict[str, str]:
    """For each name of a tensor that has an earlier one: that."""
    first: dict[int, str] = {}
    tensors = {name: call.weights[name] for name in given if name in call.weights}
    firsts = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
    return {n: other for n, other in firsts.items() if n != other and given[n] == given[other]}
