"""With `--deploy`, checks today's event classes against `events.lock`, if there is one."""

from collections.abc import Iterator

from eventbus.declare.errors import ConfigurationError
from eventbus.operations.contracts.introspection import CurrentCode
from eventbus.operations.contracts.judgement import judge
from eventbus.operations.contracts.lock import default_path, is_current, read_lock
from eventbus.text import one_line


def deploy_errors() -> Iterator[ConfigurationError]:
    path = default_path()
    if not path.exists():
        return
    try:
        code, lock = CurrentCode(), read_lock(path)
        findings = judge(code, path, lock, own=True)
    except ConfigurationError as error:
        yield error
        return
    for finding in findings:
        problem = one_line(f"{finding.subject}: {finding.who} {finding.problem}")
        code_name = "E130" if finding.is_break else "W130"
        yield ConfigurationError(code_name, problem, one_line(finding.fix))
    if not any(finding.is_break for finding in findings) and not is_current(lock, code.lock):
        yield ConfigurationError(
            "W131",
            f"{path} is out of date, so it does not protect the latest changes to the events.",
            "Run `manage.py eventbus contracts write`, and commit the file.",
        )
