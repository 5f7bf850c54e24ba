import pytest

from eventbus.core.records import Record, packed
from eventbus.formats.base import Message
from eventbus.formats.tenants import tenant_of


@pytest.mark.parametrize("pack", [list, packed])
@pytest.mark.parametrize(
    ("headers", "tenant"),
    [
        ([("ce_id", b"1"), ("tenant", b"acme")], "acme"),
        ([("Tenant ", b" acme\n")], "acme"),
        ([("tenant", b"acme"), ("TENANT", b"other")], "acme"),
        ([("tenant", b"first"), ("tenant", b"last")], "last"),
        ([("tenant", b"caf\xe9")], "caf\\xe9"),
        ([("tenant", b" ")], None),
        ([("tenant", None)], None),
        ([("other", b"acme")], None),
        ([], None),
    ],
)
def test_the_tenant_is_read_from_the_records_headers(pack, headers, tenant):
    record = Record("order", 0, 0, b"o-1", b"{}", pack(headers))

    assert tenant_of("tenant", record, None) == tenant
    assert tenant_of(None, record, None) is None


def test_an_events_own_header_outranks_its_records():
    record = Record("order", 0, 0, b"o-1", b"{}", [("tenant", b"outer")])

    def tenant(attributes):
        return tenant_of("tenant", record, Message("T", "o-1", b"{}", attributes=attributes))

    assert tenant({"TENANT": "inner"}) == "inner"
    assert tenant({"ID": "1"}) == "outer"
