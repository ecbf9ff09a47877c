"""Which of a peer's cookies a client takes, and how many it keeps."""

import re
from collections import Counter
from http import cookiejar
from typing import Any

COOKIE_BYTES_MAX = 4096
PER_PEER_MAX = 50
IN_ALL_MAX = 3000


class Jar(cookiejar.CookieJar):
    """Beyond a limit, the oldest go."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        super().extract_cookies(response, request)
        kept, counts = [], Counter[str]()
        for cookie in reversed(list(self)):
            counts[peer := cookie.domain.lstrip(".").removesuffix(".local")] += 1
            if counts[peer] <= PER_PEER_MAX:
                kept.append(cookie)
        self.clear()  # which also lets go of the paths of deleted cookies
        for cookie in reversed(kept[:IN_ALL_MAX]):
            self.set_cookie(cookie)


def is_harmless(name: bytes, value: bytes, host: str) -> bool:
    """Whether a response's header may be shown to the jar, which raises or warns at what it cannot use."""
    if name.lower() != b"set-cookie":
        return name.lower() != b"set-cookie2"
    if len(value) > COOKIE_BYTES_MAX or not re.fullmatch(b"[ -~]*", value):
        return False
    try:
        parsed = cookiejar.parse_ns_headers([value.decode()])  # type: ignore[attr-defined]
    except (ValueError, OverflowError):  # a date that cannot be
        return False
    for key, given in (attribute for cookie in parsed for attribute in cookie[1:]):
        if key == "max-age" and not re.fullmatch("-?[0-9]{1,18}", given or ""):
            return False
        # The jar takes every AID to be under `.local`, and would send that domain's cookies to them all.
        if key == "domain" and (given or "").lower().removeprefix(".") != host.lower():
            return False
    return True
