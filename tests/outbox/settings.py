"""Settings for the processes that these tests start: the test's own, through the environment."""

import json
import os

SECRET_KEY = "for tests only"
INSTALLED_APPS = ["eventbus"]
DATABASES = json.loads(os.environ["TEST_DATABASES"])
EVENTBUS = json.loads(os.environ["TEST_EVENTBUS"])
