"""A site's admin, served by a process of its own and driven in the system's Chromium."""

import contextlib
import shutil
import socket

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services.service import free_port

PATIENCE_MS = 90_000
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
USERS = """
from django.contrib.auth.models import Permission, User
User.objects.create_superuser("operator", password="secret")
viewer = User.objects.create_user("viewer", password="secret", is_staff=True)
viewer.user_permissions.add(Permission.objects.get(codename="view_console"))
"""


@contextlib.contextmanager
def chromium():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


class Admin:
    """`mishaps` gathers script errors, dialogs, missing files and requests to other hosts."""

    def __init__(self, site, browser):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.mishaps = []
        self._browser = browser
        server = site.start("runserver", "--noreload", "--insecure", f"127.0.0.1:{port}")
        site.run("shell", "-c", USERS)
        server.wait_until(lambda: _is_open(port))

    def console(self, username, **options):
        """A page logged in, and led to the console as a person would find it."""
        page = self._browser.new_page(base_url=self.url, **options)
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", self.mishaps.append)
        page.on("dialog", lambda dialog: (self.mishaps.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(self.url) or self.mishaps.append(r.url))
        page.on("response", self._check_file)
        page.goto("/admin/")
        page.get_by_label("Username").fill(username)
        page.get_by_label("Password").fill("secret")
        page.get_by_role("button", name="Log in").click()
        page.get_by_role("link", name="Console").click()
        return page

    def _check_file(self, response):
        if "/static/" in response.url and response.status >= 400:
            self.mishaps.append(response.url)


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
