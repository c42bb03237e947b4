"""A strategy's messages, kept as it wrote them until their clients can take them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message, RecordDict

from flcommon import flower_internals
from flserver.grids.base import Site
from hybridflow_utils.errors import InputError


@dataclass(frozen=True)
class Order:
    """A strategy's message for one client."""

    site: Site
    message: Message
    #: The record in it that is the global model; None if the strategy sends another.
    key: str | None

    def content(self) -> RecordDict:
        return RecordDict(dict(self.message.content))

    def as_message(self, content: RecordDict, number: int) -> Message:
        """A message with the strategy's type, time to live and group, and this content."""
        about = self.message.metadata
        group = about.group_id or str(number)
        return Message(
            content, about.dst_node_id, about.message_type, ttl=about.ttl, group_id=group
        )


def to_orders(
    messages: Iterable[Message], model: ArrayRecord, sites: Mapping[int, Site]
) -> dict[str, Order]:
    """The orders of the clients that are connected, sorted by name.

    The strategy must have been given a copy of `model`, so that its changes to that show.
    """
    orders = {}
    for message in messages:
        if (site := sites.get(message.metadata.dst_node_id)) is None:
            continue
        if site.name in orders:
            raise InputError(
                f"the strategy sends {site.name} two messages at once, and a client takes one "
                "task at a time; put both in one message, or use strategy.start"
            )
        content = RecordDict(dict(message.content))
        key = next((k for k, record in content.array_records.items() if _is(record, model)), None)
        # The strategy may go on to change its config. The model is put back at dispatch.
        content.update({name: record.copy() for name, record in content.config_records.items()})
        if key is not None:
            content[key] = ArrayRecord()
        orders[site.name] = Order(site, flower_internals.with_content(message, content), key)
    return dict(sorted(orders.items()))


def _is(record: ArrayRecord, model: ArrayRecord) -> bool:
    return list(record) == list(model) and all(record[n].data is model[n].data for n in model)
