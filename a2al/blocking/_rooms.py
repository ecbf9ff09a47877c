"""Rooms."""

import builtins
from collections.abc import Iterator
from typing import Any, final

import a2al
from a2al import Entry
from a2al.blocking._feed import Feed
from a2al.blocking._twin import Twin, mirror, parameters_of


@final
class Room(Twin[a2al.Room]):
    id: str
    link: str
    title: str

    append = mirror(a2al.Room.append)
    read = mirror(a2al.Room.read)
    mark_read = mirror(a2al.Room.mark_read)
    cursor = mirror(a2al.Room.cursor)
    unread = mirror(a2al.Room.unread)
    retract = mirror(a2al.Room.retract)
    members = mirror(a2al.Room.members)
    invite = mirror(a2al.Room.invite)
    remove = mirror(a2al.Room.remove)
    grant_admin = mirror(a2al.Room.grant_admin)
    revoke_admin = mirror(a2al.Room.revoke_admin)
    sync = mirror(a2al.Room.sync)
    status = mirror(a2al.Room.status)
    leave = mirror(a2al.Room.leave)

    @parameters_of(a2al.Room.follow)
    def follow(self, **options: Any) -> Iterator[Entry]:
        return Feed(self._loop, lambda: self._inner.follow(**options))


@final
class Rooms(Twin[a2al.Rooms]):
    create = mirror(a2al.Rooms.create, Room)
    join = mirror(a2al.Rooms.join, Room)
    get = mirror(a2al.Rooms.get, Room)
    list = mirror(a2al.Rooms.list, builtins.list[Room])
