"""The one step that every strategy is made of: ask the model at a node, run its calls, add a child."""

from dataclasses import dataclass, field, replace

from engine.core.errors import ContextOverflow
from engine.core.literals import dump
from engine.core.messages import Call, Message
from engine.core.model import Completion, Model, Request
from engine.core.task import Task, derive_seed
from engine.core.tools import FINISH, GIVE_ANSWER, Code, Environment, Observation
from engine.core.tree import Node
from engine.formats.pack import Pack, fill
from engine.search.budget import Budget, Meter
from engine.search.finish import finish, partial_answer
from engine.search.validation import check_arguments

INVENTED_NAME = "invalid_hallucination_function_name"
MAX_CALLS_KEPT = 64
_ENDINGS = (Code.ANSWER, Code.GAVE_UP)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """`compat` passes arguments on unchecked and renames invented tools in the history, as ToolBench does."""

    budget: Budget = field(default_factory=Budget)
    temperature: float | None = None
    max_tokens: int = 512
    seed: int = 0
    max_observation: int = 1024
    max_parallel_calls: int = 8
    text_is_answer: bool = False
    compat: bool = False


class Search:
    """One task's tree, and what it takes to grow it."""

    def __init__(self, task: Task, model: Model, environment: Environment, pack: Pack, rules: Rules) -> None:
        self.task = task
        self.pack = pack
        self.rules = rules
        self.meter = Meter(rules.budget, discard_last=rules.compat)
        self.root = Node(messages=pack.opening(task.query, task.overview))
        self.tools = (*environment.tools, pack.finish_tool())
        self._model = model
        self._environment = environment
        self._specs = {tool.name: tool for tool in environment.tools}
        self._examples = pack.exchanges()

    def request(self, node: Node, hint: Message | None = None) -> Request:
        """The request for the next child of `node`. Its seed depends on the child's place alone."""
        return Request(
            messages=node.history() + ((hint,) if hint else ()),
            tools=self.tools,
            examples=self._examples,
            temperature=self.rules.temperature,
            max_tokens=self.rules.max_tokens,
            seed=derive_seed(self.rules.seed, self.task.id, *node.address(), len(node.children)),
            session=self.task.id,
        )

    async def ask(self, request: Request) -> Completion:
        """Call the model within the budget. Raises `BudgetSpent`."""
        self.meter.before_model_call()
        completion = await self._model.complete(request)
        self.meter.after_model_call(completion)
        return completion

    async def expand(self, node: Node, hint: Message | None = None) -> Node:
        """Add one child to `node`. The tree changes only once the child is whole."""
        try:
            child = await self._step(node, await self.ask(self.request(node, hint)))
        except ContextOverflow as error:
            if node is self.root and hint is None:
                raise
            self.meter.counts.overflows += 1
            fault = Observation.failure(str(error), Code.MODEL_FAILED)
            child = Node(reply=Message("assistant", ""), fault=fault, pruned=True)
        assert child.reply
        child.parent, child.hint = node, hint
        child.depth = node.depth + (child.reply.content is not None) + 2 * len(child.reply.calls)
        node.children.append(child)
        return child

    async def _step(self, node: Node, completion: Completion) -> Node:
        reply, problem = completion.message, completion.problem
        if len(reply.calls) > MAX_CALLS_KEPT:
            reply, problem = replace(reply, calls=()), f"it has more than {MAX_CALLS_KEPT} calls"
        if self.rules.text_is_answer and reply.content and not (reply.calls or problem):
            answer = dump({"return_type": GIVE_ANSWER, "final_answer": reply.content})
            reply = Message("assistant", None, (Call(FINISH, answer),))
        if not reply.calls:
            return self._thought(Message("assistant", reply.content or ""), problem)

        # Nine letters and digits: the strictest chat templates take no other id.
        earlier = sum(len(step.results) for step in node.path())
        calls = [replace(call, id=f"call{earlier + i:05}") for i, call in enumerate(reply.calls, 1)]
        results: list[Observation] = []
        for index, call in enumerate(calls):
            cut = completion.cut and call is calls[-1]
            results.append(self._refusal(call, index, cut) or await self._run(call))
            if results[-1].code in _ENDINGS:
                break
        calls = calls[: len(results)]
        shown = [
            replace(call, name=INVENTED_NAME) if self.rules.compat and result.code == Code.UNKNOWN_TOOL else call
            for call, result in zip(calls, results, strict=True)
        ]
        messages = (
            replace(reply, calls=tuple(shown)),
            *(Message("tool", r.text, answers=call) for call, r in zip(shown, results, strict=True)),
        )
        return Node(
            messages=messages,
            reply=replace(reply, calls=tuple(calls)),
            results=tuple(results),
            pruned=results[-1].code == Code.GAVE_UP,
        )

    def _thought(self, reply: Message, problem: str | None) -> Node:
        if problem is None:
            return Node(messages=(reply,), reply=reply)
        self.meter.counts.malformed += 1
        feedback = fill(self.pack.malformed, problem=problem)
        fault = Observation(feedback, Code.BAD_INPUT)
        return Node(messages=(reply, Message("user", feedback)), reply=reply, fault=fault)

    def _refusal(self, call: Call, index: int, cut: bool) -> Observation | None:
        """Refuse a call for its place in the reply, whatever it says."""
        if index >= self.rules.max_parallel_calls and not self.rules.compat:
            limit = self.rules.max_parallel_calls
            return Observation.failure(f"Not run: a reply may hold at most {limit} calls.", Code.BAD_INPUT)
        if cut and not partial_answer(call) and not self.rules.compat:
            cause = "Not run: the reply reached its token limit, so this call may be incomplete. Be briefer."
            return Observation.failure(cause, Code.BAD_INPUT)
        return None

    async def _run(self, call: Call) -> Observation:
        counts = self.meter.counts
        if call.name != FINISH and call.name not in self._specs:
            counts.invented_calls += 1
            return self._clipped(Observation.failure(f"No such function name: {call.name}", Code.UNKNOWN_TOOL))
        try:
            arguments = call.values()
        except ValueError as error:
            counts.malformed += 1
            if call.name == FINISH and self.rules.compat:
                return finish(call, salvage=True)
            return Observation.failure(f"Tool input parse error... {error}", Code.BAD_INPUT)
        if call.name == FINISH:
            result = finish(call)
            counts.invalid_calls += result.code == Code.BAD_INPUT
            return result
        if not self.rules.compat:
            arguments, problems = check_arguments(self._specs[call.name], arguments)
            if problems:
                counts.invalid_calls += 1
                return self._clipped(Observation.failure(f"Invalid arguments: {problems}", Code.BAD_INPUT))
        self.meter.before_tool_call()
        result = await self._environment.call(call.name, arguments)
        counts.tool_errors += result.code != Code.OK
        return self._clipped(result)

    def _clipped(self, result: Observation) -> Observation:
        limit = self.rules.max_observation
        return result if len(result.text) <= limit else replace(result, text=result.text[:limit] + "...")
