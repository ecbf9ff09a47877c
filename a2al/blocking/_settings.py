"""What an agent publishes, and whom it lets in."""

from typing import final

import a2al
from a2al.blocking._twin import Twin, mirror


@final
class Access(Twin[a2al.Access]):
    allow = mirror(a2al.Access.allow)
    deny = mirror(a2al.Access.deny)
    forget = mirror(a2al.Access.forget)
    set_token = mirror(a2al.Access.set_token)
    rules = mirror(a2al.Access.rules)


@final
class Records(Twin[a2al.Records]):
    set_profile = mirror(a2al.Records.set_profile)
    profile = mirror(a2al.Records.profile)
    put = mirror(a2al.Records.put)
    get = mirror(a2al.Records.get)
    remove = mirror(a2al.Records.remove)
