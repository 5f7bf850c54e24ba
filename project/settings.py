"""With no variables set, the shop uses the stand-ins that `make demo` starts."""

import os
from pathlib import Path

import dj_database_url

DEMO_DIR = Path(os.environ.get("DEMO_DIR") or Path(__file__).resolve().parent.parent / ".demo")
FAKE_REDIS_PORT = os.environ.get("FAKE_REDIS_PORT") or "6479"

KAFKA_URL = os.environ.get("KAFKA_URL") or "embedded://127.0.0.1:9192"
BROKER = os.environ.get("BROKER") or "kafka"

EVENTBUS = {
    "default": {
        "URL": "database://" if BROKER == "database" else KAFKA_URL,
        "SERVICE": "shop",
        "TENANT_HEADER": "tenant",
        "TOPICS": {name: {"PARTITIONS": 4} for name in ("order", "payment", "shipment")},
        "JOURNAL_DAYS": 7,
        # Short, so that Ctrl-C does not wait long for the slow order.
        "DRAIN_TIMEOUT": 2,
    },
}

CELERY_BROKER_URL = os.environ.get("REDIS_URL") or f"redis://127.0.0.1:{FAKE_REDIS_PORT}/0"
CELERY_TASK_DEFAULT_QUEUE = "shop"

if url := os.environ.get("DATABASE_URL"):
    DATABASES = {"default": dj_database_url.parse(url, conn_max_age=60, conn_health_checks=True)}
else:
    DEMO_DIR.mkdir(parents=True, exist_ok=True)
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(DEMO_DIR / "shop.sqlite3"),
            # Without these, handlers that write at the same time get "database is locked".
            "OPTIONS": {
                "transaction_mode": "IMMEDIATE",
                "timeout": 20,
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
            },
        },
    }

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "eventbus",
    "project.billing",
    "project.checkout",
    "project.emails",
    "project.orders",
    "project.partners",
    "project.search",
    "project.webhooks",
]

# The rest is what any Django project with an admin has.

SECRET_KEY = os.environ.get("SECRET_KEY") or "insecure, and only for the example"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "project.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(levelname)s %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "eventbus": {"level": "INFO"},
        "django.request": {"level": "ERROR"},
        "django.server": {"level": "ERROR"},
    },
}
