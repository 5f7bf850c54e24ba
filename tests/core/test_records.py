import copy

import pytest

from eventbus.core.records import PackedHeaders, Record, fingerprint, packed, unpacked

HEADERS = [("z", b"\xff"), ("é", None), ("", b"")]


def test_packed_headers_read_like_the_list():
    headers = packed(HEADERS)
    assert type(headers) is PackedHeaders
    assert (len(headers), headers[-1], headers[:2]) == (3, ("", b""), HEADERS[:2])
    assert repr(headers) == repr(HEADERS)
    assert copy.deepcopy(headers) == HEADERS
    assert headers != HEADERS[::-1]


@pytest.mark.parametrize("headers", [HEADERS, [("a", b"1"), ("b", None), ("a", b"2")], ()])
def test_packing_changes_neither_a_record_nor_its_fingerprint(headers):
    plain, small = (Record("t", 0, 0, b"k", b"v", each) for each in (headers, packed(headers)))
    assert unpacked(small) == plain
    assert fingerprint(small) == fingerprint(plain)
