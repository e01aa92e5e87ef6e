"""Why an attempt was not solved, in a few words that many attempts share."""

from engine.evaluation.grading import Graded
from engine.toolbench.verdict_files import UNSOLVABLE

_APART = {
    "missing": "no answer file",
    "failed": "outage during the run",
    "judge_error": "judge error",
    "unsure": "judge unsure",
}
_STOPS = {
    "tokens": "token budget spent",
    "model_calls": "model calls spent",
    "tool_calls": "tool calls spent",
    "seconds": "time spent",
    "committed": "stuck after an irreversible call",
}


def cause(graded: Graded) -> str | None:
    attempt, answer = graded.attempt, graded.attempt.answer
    if graded.outcome != "unsolved" or not (answer and graded.votes):
        return _APART.get(graded.outcome)
    if graded.votes.solvable.count(UNSOLVABLE) > len(graded.votes.solvable) / 2:
        return "task unsolvable"
    if answer.text or attempt.stop == "answer":
        return "wrong final state" if attempt.checks.get("state") is False else "wrong answer"
    if attempt.stop in _STOPS:
        return _STOPS[attempt.stop]
    return "gave up" if attempt.gave_up else "no final answer"
