"""The user's side of a conversation: the turns that are scripted, and then those that a model plays."""

import copy
from itertools import dropwhile

from engine.core.calls import final_answer
from engine.core.model import Message, Model, Request
from engine.core.task import Task, UserTurn
from engine.core.tools import Code, derive_seed
from engine.core.trajectory import Node

END = "[END]"
_MAX_REASONING_TOKENS = 4096
_SYSTEM = (
    "You play a person who is talking to an assistant. Write only that person's next message, in a sentence or two. "
    "Give a detail when you are asked for it, and invent none that your goal does not hold. "
    f"Once your goal is met, or cannot be met, write {END} alone."
)


class User:
    """Hears only the agent's answers, never its calls. The `model` is for a task with a simulated user."""

    def __init__(
        self, task: Task, model: Model, seed: int = 0, temperature: float | None = None, max_tokens: int = 256
    ) -> None:
        conversation = task.conversation
        self._task, self._model, self._seed = task, model, seed
        self._temperature, self._max_tokens = temperature, max_tokens
        self._script = list(conversation.turns)
        self._to_play = conversation.user.max_turns if conversation.user else 0
        spoken = (m for m in conversation.history if m.content and m.role != "tool" and not m.calls)
        self._heard = [f"{'You' if m.role == 'user' else 'Assistant'}: {m.content}" for m in spoken]
        self._heard.append(f"You: {task.query}")

    @property
    def may_go_on(self) -> bool:
        return bool(self._script or self._to_play)

    def copy(self) -> "User":
        """One who has heard the same so far, and goes on apart from this one."""
        twin = copy.copy(self)
        twin._script, twin._heard = list(self._script), list(self._heard)
        return twin

    def may_reply(self, answer: Node) -> bool:
        return bool(self._left_after(answer) or self._to_play)

    def _left_after(self, answer: Node) -> list[UserTurn]:
        acted = any(change.result.code == Code.OK for node in answer.this_turn() for change in node.changes)
        return list(dropwhile(lambda turn: acted and turn.if_asked, self._script))

    async def reply(self, answer: Node) -> UserTurn | None:
        """The next turn, or None if the conversation is over. Raises `Outage`."""
        self._heard.append(f"Assistant: {final_answer(answer.finish)}")
        self._script = self._left_after(answer)
        turn = self._script.pop(0) if self._script else await self._played()
        self._heard += [f"You: {turn.text}"] if turn else []
        return turn

    async def _played(self) -> UserTurn | None:
        if not (self._to_play and (person := self._task.conversation.user)):
            return None
        about = [_SYSTEM, person.persona and f"Who you are: {person.persona}", f"Your goal: {person.goal}"]
        asked = "\n\n".join(["The conversation so far:", *self._heard, "What do you say next?"])
        request = Request(
            (Message("system", "\n".join(filter(None, about))), Message("user", asked)),
            temperature=self._temperature,
            max_tokens=self._max_tokens,
            seed=derive_seed(self._seed, self._task.id, len(self._heard)),
            session=f"{self._task.id}/user",
            reasoning_tokens=_MAX_REASONING_TOKENS,
        )
        text = ((await self._model.complete(request)).message.content or "").strip().removeprefix("You:")
        # Words before the marker are still said, since they may be the "yes" that the agent waits for.
        text, ended, _ = text.partition(END)
        self._to_play = 0 if ended or not text.strip() else self._to_play - 1
        return UserTurn(text.strip()) if text.strip() else None
