import pytest

from tests.outbox.conftest import serve

__all__ = ["serve"]


@pytest.fixture
def on_kafka(shop, kafka):
    shop.connect(kafka.url)
    return shop
