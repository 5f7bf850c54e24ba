from tests.outbox.conftest import database_proxy, database_server, fake_clock, memory, serve, site

__all__ = ["database_proxy", "database_server", "fake_clock", "memory", "serve", "site"]
