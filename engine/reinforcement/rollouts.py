"""Grow a task's tree of attempts, and reward each path.

Every path is an episode of its own, with its own tools and user, and a fork retraces the path that it branches off.
Paths can therefore run at once, and a scorer sees what it would see in `infer`.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from engine.core.errors import Outage, ToolgroveError, one_line, redact
from engine.core.literals import encodable
from engine.core.model import Completion, Model, Request, Weights, close
from engine.core.task import Task
from engine.core.tools import Code, Effect, derive_seed
from engine.core.trajectory import Node, Trajectory
from engine.evaluation.judges import JudgePlan, about_answer
from engine.evaluation.stats import WORTH
from engine.execution import Services
from engine.inference.episode import Agent, Episode, Fork
from engine.inference.plan import Plan
from engine.models.loading import build_model
from engine.reinforcement.advantages import Row, draws, expert_rows, policy_rows, values
from engine.reinforcement.output import METHOD
from engine.search.expand import Observer, Search
from engine.search.rules import Counts
from engine.toolbench.converted import convert
from engine.toolbench.verdict_files import SOLVED

#: What a write adds to the doubt about a step, and the most doubt that there is about prose.
_WRITE, _PROSE = 0.5, 0.15


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    """A tree for a `step`, or without one a single search for validation. A tree that is `shown` comes back too."""

    task: Task
    weights: Weights
    step: int | None = None
    expert: bool = False
    shown: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    """What became of an order. `value` is the expected reward, and None if no path has one.

    `errors` has the cause for each path that is left out, and `fault` that of a crash, which stops the run. `surprise`
    sums the negative log-probabilities of the tokens that were `chosen`, of all that were `generated`.
    """

    value: float | None = None
    paths: int = 0
    rows: Sequence[Row] = ()
    errors: Sequence[str] = ()
    fault: str | None = None
    generated: int = 0
    chosen: int = 0
    surprise: float = 0.0
    tree: bytes | None = None


@dataclass(frozen=True, slots=True)
class _Policy:
    """The model at one version. Each `path` of a tree draws with seeds of its own."""

    model: Model
    weights: Weights
    path: int | None

    async def complete(self, request: Request) -> Completion:
        if self.path is not None:
            request = replace(request, on_policy=True, seed=derive_seed(request.seed, self.path))
        return await self.model.complete(replace(request, weights=self.weights))


class _Onward:
    """One chain from the latest node, with no hint."""

    async def explore(self, search: Search) -> None:
        node = search.nodes[-1]
        while not node.end:
            node = await search.expand(node)


class _Places(Observer):
    """Notes where an episode could be forked: wherever it asks, until it has done what cannot be undone."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self.forks: dict[Node, Fork] = {}

    def asking(self, node: Node, request: Request) -> None:
        if all(change.result.effect != Effect.IRREVERSIBLE for change in node.state()):
            self.forks[node] = self._episode.fork_at(node)


@dataclass(eq=False, slots=True)
class Tree:
    """`ends` has the trajectory of each path by its leaf, and `forks` the places below the root to branch off."""

    root: Node | None = None
    ends: dict[Node, Trajectory] = field(default_factory=dict)
    rewards: dict[Node, float] = field(default_factory=dict)
    forks: dict[Node, Fork] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def add(self, at: Node | None, path: Trajectory, reward: float, forks: dict[Node, Fork]) -> None:
        """Hang what is new in a path below the node that it was forked at."""
        node = at or self.root or replace(path.root, children=[])
        self.root = self.root or node
        for step in path.nodes[len(node.path()) :]:
            node = node.adopt(replace(step, children=[]))
            if step in forks:
                self.forks[node] = replace(forks[step], node=node)
        if node.parent and not node.children:
            self.ends[node], self.rewards[node] = path, reward

    def where_to_fork(self, count: int) -> list[Node | None]:
        """By the doubt about what followed a node, shared among its children. None is the root. No reward is read."""
        if not (self.root and self.forks):
            return [None] * count
        doubts = {node: max(map(doubt, node.children), default=0) for node in (self.root, *self.forks)}
        children, chosen = Counter({node: len(node.children) for node in doubts}), []
        for _ in range(count):
            children[node := max(doubts, key=lambda each: doubts[each] / max(children[each], 1))] += 1
            chosen.append(node if node.parent else None)
        return chosen

    def stored(self) -> bytes:
        """With each node's value as its score, and the best path as the chosen one. The token ids are left out."""
        assert self.root
        nodes, best = list(self.root.walk()), max(self.rewards, key=self.rewards.__getitem__)
        for node, value in values(self.root, self.rewards).items():
            node.score, node.tokens = value, None
        spent = [node.usage for node in nodes if node.usage]
        counts = Counts(
            model_calls=len(spent),
            tool_calls=sum(result.code != Code.ANSWER for node in nodes for result in node.results),
            prompt_tokens=sum(usage.prompt for usage in spent),
            cached_tokens=sum(usage.cached for usage in spent),
            completion_tokens=sum(usage.completion for usage in spent),
        )
        return replace(self.ends[best], nodes=nodes, chosen=best, method=METHOD, counts=asdict(counts)).encode()


def doubt(step: Node) -> float:
    """How unlikely a step's least likely token was, and more if the step wrote.

    Prose always holds unlikely words, most of which change nothing, so it counts for less.
    """
    logprobs = [each for tokens in draws(step) for each in tokens.logprobs if each is not None]
    acts = any(result.code != Code.ANSWER for result in step.results)
    return (1 - math.exp(min(logprobs, default=0))) * (1 if acts else _PROSE) + _WRITE * bool(step.changes)


class Grower:
    """Takes an `Order`, and gives its `Group`. A path that ends in an outage has no reward, and is left out.

    A crash is not, since a scorer that crashes on bad attempts would hide them from training and from validation.
    """

    def __init__(
        self, plan: Plan, rollouts: int, temperature: float, forks: int, judge: JudgePlan | None, services: Services
    ) -> None:
        self._agent = agent = Agent(plan, services)
        self._rollouts, self._temperature, self._forks = rollouts, temperature, forks
        self._judge_model = build_model(judge.model) if judge and judge.model else None
        self._judge = judge.worker(Services(self._judge_model)) if judge else None
        self._secrets = plan.secrets()
        # A live service is reset for whole episodes, one at a time. A tool that a search found is not on a fork's path.
        self._live = bool(agent.suite and agent.suite.live)
        self._forkable = not (self._live or plan.settings.tool_lookups)

    async def __call__(self, order: Order) -> Group:
        try:
            found = self._agent.episode(order.task)
            await found.retrieve(order.task.query)
            order = replace(order, task=found.task)
            return await (self._validate(order) if order.step is None else self._grow(order))
        except ToolgroveError as error:
            return Group(errors=[self._cause(error)])
        except Exception as error:
            return Group(fault=f"task {order.task.id}: {self._cause(error)}")

    async def _validate(self, order: Order) -> Group:
        episode = self._agent.episode(order.task)
        episode.model = _Policy(self._agent.model, order.weights, None)
        return Group(value=await self._reward(await episode.run()), paths=1)

    async def _grow(self, order: Order) -> Group:
        tree, chains = Tree(), self._rollouts - self._forks * self._forkable
        await self._add_paths(tree, order, [None] * chains, 0)
        await self._add_paths(tree, order, tree.where_to_fork(self._rollouts - chains), chains)
        if not (tree.root and tree.rewards):
            return Group(errors=tree.errors)
        steps = list(tree.root.walk())
        logprobs = [each for node in steps for tokens in draws(node) for each in tokens.logprobs if each is not None]
        return Group(
            value=values(tree.root, tree.rewards)[tree.root],
            paths=len(tree.rewards),
            rows=(expert_rows if order.expert else policy_rows)(tree.root, tree.rewards),
            errors=tree.errors,
            generated=sum(len(tokens.reply) for node in steps for tokens in draws(node)),
            chosen=len(logprobs),
            surprise=-sum(logprobs),
            tree=tree.stored() if order.shown else None,
        )

    async def _add_paths(self, tree: Tree, order: Order, starts: Sequence[Node | None], first: int) -> None:
        """The paths join the tree in their order, whichever ends first."""
        slots = asyncio.Semaphore(1 if self._live else len(starts))

        async def path(number: int, start: Node | None) -> tuple[Trajectory, float, dict[Node, Fork]] | Exception:
            episode = self._agent.episode(order.task)
            episode.strategy, episode.fork = _Onward(), tree.forks[start] if start else None
            episode.model, seed = _Policy(self._agent.model, order.weights, number), episode.rules.seed
            episode.rules = replace(episode.rules, temperature=self._temperature, seed=derive_seed(seed, order.step))
            try:
                async with slots:
                    trajectory = await episode.run(places := _Places(episode))
                return trajectory, await self._reward(trajectory), places.forks
            except Exception as error:
                return error

        ended = await asyncio.gather(*(path(number, start) for number, start in enumerate(starts, first)))
        for start, result in zip(starts, ended, strict=True):
            if isinstance(result, ToolgroveError):
                tree.errors.append(self._cause(result))
            elif isinstance(result, Exception):
                raise result
            else:
                tree.add(start, *result)

    async def _reward(self, path: Trajectory) -> float:
        """A judge's verdict, or else a scorer's value, or else whether the task's own check passed."""
        if not self._judge:
            return float(path.score.value if path.score and path.score.value is not None else bool(path.solved))
        if not path.answer:
            return 0.0
        verdict = await self._judge((about_answer(convert(path), "steps"), derive_seed(path.query_id)))
        if verdict.choice is None:
            raise Outage(f"the judge gave no verdict: {verdict.reason}")
        path.solved = verdict.choice == SOLVED
        return WORTH[verdict.choice]

    def _cause(self, error: Exception) -> str:
        return encodable(redact(one_line(error), self._secrets))

    async def aclose(self) -> None:
        await close(self._agent)
        await close(self._judge_model)
