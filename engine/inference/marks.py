"""Score one episode: read its state, compare with what is expected, and ask the scorer. A guide does so on the way."""

from dataclasses import dataclass
from typing import Any

from engine.core.task import Task
from engine.core.trajectory import Node, Trajectory
from engine.inference.tasks import CaseTools
from engine.search.expand import Search
from engine.search.guides import UNKNOWN
from engine.search.user import User
from engine.tasks.expected_calls import check_calls
from engine.tasks.scorers import apply_scorer, check
from engine.tasks.service import call_hook
from engine.tasks.suite import Case, Scorer, Suite
from engine.tools.toolbox import Toolbox


@dataclass(frozen=True, slots=True)
class Marks:
    suite: Suite | None
    task: Task
    toolbox: Toolbox
    tools: CaseTools | None

    async def mark(self, trajectory: Trajectory, end: Node, scorer: Scorer | None) -> None:
        """The state is that after the path to `end`. A scorer overrules what the task expects."""
        task = self.task
        case = task.case or Case(task.query, task.expected, exact=task.exact, setup=task.setup)
        check(case, trajectory, await self._state(end), self.toolbox.secrets)
        if task.expected_calls is not None:
            check_calls(task.expected_calls, trajectory)
        if scorer:
            await apply_scorer(scorer, trajectory)
        elif not task.case and task.expected_calls is None:
            trajectory.score = None

    async def checked(self, scorer: Scorer | None, user: User, search: Search, node: Node) -> float:
        """The guide that sees the task's own check: 1 for an answer that passes, and less than open paths if not."""
        if node.end != "answer":
            return UNKNOWN
        await self.mark(trajectory := search.trajectory(node), node, scorer)
        if trajectory.solved is not False:
            return 1.0
        if user.may_reply(node):
            return UNKNOWN
        return max(trajectory.score.value or 0, 0) * UNKNOWN if trajectory.score else 0.0

    async def guessed(self, guide: Scorer, search: Search, node: Node) -> float:
        """The value that a scorer gives to the path so far. It sees the question, and nothing that is expected."""
        await apply_scorer(guide, trajectory := search.trajectory(node))
        assert trajectory.score and trajectory.score.value is not None
        return trajectory.score.value

    async def _state(self, end: Node) -> Any:
        if self.suite and self.suite.read_state:
            return await call_hook("read_state", self.suite.read_state, self.task.case, self.toolbox.timeout)
        return await self.tools.final_state(self.toolbox, end) if self.tools else None
