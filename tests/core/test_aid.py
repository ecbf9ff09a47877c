import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from a2al import AID, InvalidAID
from tests.vectors import IDENTITY, each

NATIVE, ETHEREUM, PARALISM = (case["json"]["aid"] for case in IDENTITY["generated"])


@each(IDENTITY["aid_text"])
def test_text_is_read_as_a2ald_reads_it(case):
    if "all upper case" in case["about"]:  # a2ald refuses it, but like all lower case it has no checksum
        assert AID(case["text"]) == AID(case["text"].lower())
        return
    if not case["valid"]:
        with pytest.raises(InvalidAID):
            AID(case["text"])
        return
    aid = AID(case["text"])
    assert bytes(aid).hex() == case["aid_bytes"]
    assert str(aid) == case.get("canonical", case["text"])


@pytest.mark.parametrize("text", [NATIVE, ETHEREUM, PARALISM])
@pytest.mark.parametrize(
    "pasted",
    ["{}\r\n", "\ufeff{}", '"{}"', "`{}`.", "<{}>", "\u201c{}\u201d", "a2al://{}/", "\u00a0{}\u200b"],
)
def test_an_aid_is_read_as_people_paste_it(text, pasted):
    assert AID(pasted.format(text)) == AID(pasted.format(text).upper()) == AID(text)
    assert AID(f"{text[:20]}\n  {text[20:]}") == AID(text)


@pytest.mark.parametrize(
    ("mistyped", "cause"),
    [
        ("", "it is empty"),
        (NATIVE[:-1], "41 digits and an AID has 42"),
        (NATIVE[:10] + "O" + NATIVE[11:], "'O' is not a hexadecimal digit"),
        (NATIVE[:-1] + "8", "checksum"),
        (NATIVE.swapcase(), "a character or its case is wrong"),
        (ETHEREUM[2:], "needs its 0x"),
        (ETHEREUM + "0", "41 digits and an Ethereum AID has 40"),
        (PARALISM[:-1] + "q", "checksum"),
        (PARALISM[:9] + "b" + PARALISM[10:], "'b' is never part"),
        ("b0" + "0" * 40, "starts with b0"),
        (NATIVE.encode(), "21 bytes, not 42"),
        (None, "not NoneType"),
    ],
)
def test_a_mistyped_aid_says_what_is_wrong(mistyped, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        AID(mistyped)
    assert isinstance(caught.value, InvalidAID)


def test_a_private_key_pasted_by_mistake_is_not_repeated():
    secret = IDENTITY["generated"][0]["json"]["master_private_key_hex"]
    with pytest.raises(InvalidAID) as caught:
        AID(secret)
    assert secret[:16] not in str(caught.value)


def test_aids_are_values():
    aids = [AID(ETHEREUM), AID(NATIVE), AID(PARALISM)]
    assert sorted(aids) == [AID(NATIVE), AID(PARALISM), AID(ETHEREUM)]
    assert {AID(NATIVE), AID(NATIVE.lower()), AID(bytes(aids[1]))} == {aids[1]}
    assert pickle.loads(pickle.dumps(aids)) == aids
    assert f"{aids[1]:.6}" == NATIVE[:6]


@settings(derandomize=True, deadline=None)
@given(st.integers(0xA0, 0xAF), st.binary(min_size=20, max_size=20))
def test_every_aid_survives_its_text_and_a_url(version, key_hash):
    aid = AID(bytes([version]) + key_hash)
    assert AID(str(aid)) == AID(str(aid).lower()) == aid
