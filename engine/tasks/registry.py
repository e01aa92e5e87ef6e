"""Find a suite by its name, or in the user's code."""

from engine.core.errors import InputError
from engine.tasks.suite import Suite
from engine.tools.loading import Reference

BUILT_IN = {
    "typewriter-1": Reference("engine.tasks.suites.typewriter", "ONE_TOOL"),
    "typewriter-26": Reference("engine.tasks.suites.typewriter", "TOOL_PER_LETTER"),
    "maths": Reference("engine.tasks.suites.maths", "SUITE"),
    "relational": Reference("engine.tasks.suites.relational", "SUITE"),
    "flaky": Reference("engine.tasks.suites.flaky", "SUITE"),
}


def find_suite(task: str) -> Reference:
    """`task` is a built-in name, `file.py:name` or `module:name`. The reference can be sent to any worker."""
    if task in BUILT_IN:
        return BUILT_IN[task]
    if ":" not in task:
        raise InputError(f"there is no task {task!r}; use {', '.join(BUILT_IN)}, or file.py:name for your own")
    return Reference.parse(task)


def load_suite(task: str | Reference | Suite) -> Suite:
    if isinstance(task, Suite):
        return task
    reference = find_suite(task) if isinstance(task, str) else task
    suite = reference.load()
    if not isinstance(suite, Suite):
        raise InputError(f"{reference.location}: {reference.name or 'it'} is not a Suite")
    return suite
