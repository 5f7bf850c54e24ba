from tests.consumer.conftest import rig

__all__ = ["rig"]
