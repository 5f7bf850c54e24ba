"""A project whose workers the tests start. It has no line about eventbus's worker side."""

import os

import dj_database_url

SECRET_KEY = "for tests only"
INSTALLED_APPS = ["eventbus", "tests.integration.celery.site"]
DATABASES = {"default": dj_database_url.parse(os.environ.get("DATABASE_URL", "sqlite://:memory:"))}
EVENTBUS = {
    "default": {
        "URL": os.environ.get("KAFKA_URL", "memory://"),
        "SERVICE": "depot",
        "NAMESPACE": os.environ["NAMESPACE"],
        "REDIS_URL": os.environ.get("FENCE_URL"),
        "CELERY_LEASE": float(os.environ.get("LEASE", "2")),
        "MIDDLEWARE": ["tests.integration.celery.site.journal.middleware"],
    }
}
