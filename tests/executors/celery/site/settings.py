"""A project whose workers the tests start. It has no line about eventbus's worker side."""

import os

SECRET_KEY = "for tests only"
INSTALLED_APPS = ["eventbus", "tests.executors.celery.site"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
EVENTBUS = {
    "default": {
        "URL": "memory://",
        "SERVICE": "depot",
        "NAMESPACE": os.environ["NAMESPACE"],
        "REDIS_URL": os.environ.get("FENCE_URL"),
        "MIDDLEWARE": ["tests.executors.celery.site.journal.middleware"],
    }
}
