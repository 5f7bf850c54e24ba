"""Links from a project's own admin pages to an aggregate's timeline."""

from urllib.parse import urlencode

from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString


def timeline_url(aggregate: str | None, id: object, *, site: str = "admin") -> str:
    """Returns the address of an aggregate's timeline, as in `timeline_url("order", order.pk)`.

    Args:
        aggregate: The aggregate type. With None, `id` may be that of any aggregate, of an event or
            of a correlation.
        id: The aggregate id, which is turned into text.
        site: The name of the `AdminSite` that has the console.
    """
    query = {"q": str(id)} | ({} if aggregate is None else {"aggregate": aggregate})
    address = reverse("admin:eventbus_console_timeline", current_app=site)
    return f"{address}?{urlencode(query, errors='backslashreplace')}"


def timeline_link(
    aggregate: str | None, id: object, *, text: str = "What happened", site: str = "admin"
) -> SafeString:
    """Returns a link to `timeline_url`, for a `ModelAdmin`'s read-only field or column.

    Args:
        aggregate: The aggregate type, or None as for `timeline_url`.
        id: The aggregate id. If it is None or "", as on the page that adds an object, the result is
            empty.
        text: The link's text.
        site: The name of the `AdminSite` that has the console.
    """
    if id is None or id == "":
        return SafeString()
    return format_html('<a href="{}">{}</a>', timeline_url(aggregate, id, site=site), text)
