"""Naming what has happened to a key file's text, on its way through a shell or a secret store.

No explanation repeats any of the text, which may hold a key.
"""

import re

_QUOTE_IT = "In a shell, put the text in single quotes."

# How the text starts, and what that shows. The first that fits is given.
_CAUSES = [
    (r"\Z", "It is empty. Check that the variable or the secret has a value."),
    (r"\$[{(]?\w|%\w+%", "It looks like a variable's name, which nothing has replaced by its value."),
    (r"(0x)?[0-9a-fA-F]{64,}\Z", "It looks like a key alone. Give the whole of the key file's text."),
    (r"(ey|ew|77u/)[\w\s+/-]{20,}=*\Z", "It looks like Base64. Decode it first."),
    (r"b['\"]", "It looks like `str()` of bytes. Pass the bytes themselves."),
    (r"(export )?\w+=['\"]?\{", "It starts with a variable's name. Give only what follows the `=`."),
    (r"['\"`]+\s*\{", "It has quotes around it, which `docker --env-file` keeps, for one. Remove them."),
    (r"\{[^\"]*\\[nr\"]", "Its quotes or line breaks are escaped with backslashes. Store it unescaped."),
    (r"\{\s*['\u2018\u201c]", f"Its double quotes have been replaced by another kind. {_QUOTE_IT}"),
    (r"\{\s*\w+\s*:|(service_tcp|data|\w+_hex):", f"Its double quotes have been removed. {_QUOTE_IT}"),
    (r"\{[^}]*\Z", "It is cut short, perhaps at a space or a line break. Quote it, or put it on one line."),
    (r"\{.*[\xa0\u200b]", "It has non-breaking or invisible spaces, as text from a web page may."),
    (r"[^{\n]*([/\\][^{\n]*|\.\w+)\Z", "It looks like a path, in place of the text of the file."),
]


def likely_cause(text: str) -> str:
    """Say why this text is not a JSON object, or give an empty string if no usual mistake fits."""
    start = text.strip()[:2000]  # more than any key file, and little enough to search
    return next((cause for pattern, cause in _CAUSES if re.match(pattern, start, re.DOTALL)), "")
