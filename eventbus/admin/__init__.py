"""The operations console. Django's admin finds this package, and nothing else imports it."""

from django.contrib import admin

from eventbus.admin.routes import ConsoleAdmin
from eventbus.models import Console

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Adds the console to an admin site. The default site has it already."""
    if not site.is_registered(Console):
        site.register(Console, ConsoleAdmin)


register(admin.site)
