"""a2ald's routes and tools, under its names and with its shapes."""

from a2al._host.api import (
    access,
    agents,
    calling,
    chat,
    events,
    finding,
    importing,
    keys,
    node,
    notes,
    objects,
    rooms,
)

_MODULES = node, keys, agents, access, finding, calling, notes, events, chat, rooms, objects, importing
OPERATIONS = [operation for module in _MODULES for operation in module.operation]
