"""Keys as text, as they come from an environment variable or a secret store."""

import base64
import json
import traceback
from pathlib import Path

import pydantic
import pytest

import a2al

IDENTITY = a2al.Identity.generate()
TEXT = IDENTITY.to_json()
FIELDS = json.loads(TEXT)
KEY = FIELDS["operational_private_key_hex"]
INDENTED = json.dumps(FIELDS, indent=2)

AS_PASTED = {
    "newline": TEXT + "\n",
    "spaces": f" \t{TEXT}\xa0",
    "BOM": "\ufeff" + TEXT,
    "CRLF": INDENTED.replace("\n", "\r\n") + "\r\n",
    "joined": INDENTED.replace("\n", " "),
    "bytes": TEXT.encode(),
    "bytes with BOM": INDENTED.encode("utf-8-sig"),
    "UTF-16": INDENTED.encode("utf-16"),
}
MISTAKES = [
    (None, "variable or the secret is set"),
    ("", "empty"),
    (" \n", "empty"),
    ("${AGENT_KEY}", "variable's name, which"),
    ("/run/secrets/key", "path"),
    ("key.json", "path"),
    ("C:\\keys\\me", "path"),
    (Path("key.json"), "`load`"),
    (FIELDS, "json.dumps"),
    (pydantic.SecretStr(TEXT), "get_secret_value"),
    (KEY, "key alone"),
    (base64.b64encode(TEXT.encode()), "Base64"),
    (base64.encodebytes(INDENTED.encode()).decode(), "Base64"),
    (str(TEXT.encode()), "of bytes"),
    (f"AGENT_KEY={TEXT}", "follows the `=`"),
    (f"'{TEXT}'", "quotes around"),
    (json.dumps(TEXT), "quotes around"),
    (TEXT.replace('"', '\\"'), "backslashes"),
    (INDENTED.replace("\n", "\\n"), "backslashes"),
    (str(FIELDS), "another kind"),
    (TEXT.replace('"', ""), "quotes have been removed"),
    ("service_tcp:", "quotes have been removed"),  # all that bash keeps of an unquoted `export`
    ("{", "cut short"),
    (TEXT[:256], "cut short"),
    (INDENTED.replace("  ", "\xa0\xa0"), "non-breaking"),
    (TEXT + "\udc80", "not JSON"),
    (TEXT.replace(KEY, KEY[:-2]), "126 digits"),
    (IDENTITY.master_key.to_json(), "master key"),
]


@pytest.mark.parametrize("form", AS_PASTED)
def test_text_is_read_as_it_is_pasted(form):
    assert a2al.Identity.from_json(AS_PASTED[form]) == IDENTITY


@pytest.mark.parametrize(("given", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_is_named_and_the_key_is_not(given, cause):
    with pytest.raises((a2al.InvalidIdentity, TypeError), match=cause) as caught:
        a2al.Identity.from_json(given)
    error = caught.value
    while error:
        assert KEY[:12] not in f"{traceback.format_exception(error)} {error!r} {vars(error)}"
        error = error.__context__


@pytest.mark.parametrize("key", [IDENTITY, IDENTITY.master_key, a2al.MasterKey.generate(kind="ethereum")])
def test_the_text_is_one_line_of_a_key_file(key, tmp_path):
    key.save(tmp_path / "saved")
    (tmp_path / "written").write_text(key.to_json())
    assert type(key).from_json((tmp_path / "saved").read_text()) == key
    assert type(key).load(tmp_path / "written") == key
    assert key.to_json().split() == [key.to_json()]


def test_text_with_a_password():
    text = IDENTITY.to_json(password="horse")
    assert KEY[:12] not in text
    assert a2al.Identity.from_json(text, password="horse") == IDENTITY
    with pytest.raises(a2al.InvalidIdentity, match="encrypted"):
        a2al.Identity.from_json(text)
    with pytest.raises(a2al.InvalidIdentity, match=r"wrong.*white space"):
        a2al.Identity.from_json(text, password="horse\n")
