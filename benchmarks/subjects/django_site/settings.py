import dj_database_url
from celery import Celery

from benchmarks.subjects.work import JOB

SECRET_KEY = "for benchmarks only"
INSTALLED_APPS = ["eventbus", "benchmarks.subjects.django_site"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": dj_database_url.parse(JOB["database"])}
EVENTBUS = {
    "default": {
        "URL": f"kafka://{JOB['bootstrap']}",
        "SERVICE": JOB["group"],
        "OPTIONS": JOB["fetch"],
        "JOURNAL_DAYS": JOB.get("journal_days"),
        "TENANT_HEADER": "tenant" if JOB.get("tenants") else None,
        "AGGREGATES": {"order": {"TOPIC": JOB["topic"]}},
    }
}

app = Celery("bench", broker=JOB["redis"])
app.conf.update(task_default_queue=JOB["group"], worker_enable_remote_control=False)
app.set_default()
