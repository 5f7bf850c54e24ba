from tests.operations.conftest import operator, shop, staff

__all__ = ["operator", "shop", "staff"]
