"""Scripted agents for conversations and live services. Ray's workers load this file by its path."""

import asyncio
import json
import re

from engine import Call, Completion, Message, Tool, action, observation
from engine.core.model import Usage

__all__ = ["Basket"]


class Basket(Tool):
    def __init__(self):
        self.items = []

    @action(irreversible=False)
    def add(self, item: str) -> list:
        """Put an item in the basket."""
        self.items.append(item)
        return self.items

    @observation
    def look(self) -> list:
        """What is in the basket."""
        return self.items

    def read_state(self):
        return list(self.items)


def says(text, **more):
    return Completion(Message("assistant", text), Usage(10, 2), **more)


def calls(name, /, **arguments):
    return Completion(Message("assistant", None, (Call(name, json.dumps(arguments)),)), Usage(10, 2))


def spoken(request):
    """Each message as its role and its text, or its calls' names."""
    return [(each.role, " ".join(call.name for call in each.calls) or each.content) for each in request.messages]


class Clerk:
    """Solves every task of the rooms example from what the user and the tools have said."""

    async def complete(self, request):
        await asyncio.sleep(0.01)
        said = " ".join(each.content for each in request.messages if each.role == "user")
        results = [each.content for each in request.messages if each.role == "tool"]
        room, day = re.search(r"Amber|Coral|Flint|Onyx", said), re.search(r"\w+day", said)
        person = re.search(r"Sales|Research|Marketing|Security", said)
        if said.startswith("How many"):
            return (
                says(f"It has {json.loads(results[0])['seats']} seats.") if results else calls("get_room", name=room[0])
            )
        if said.startswith("Cancel") and len(results) < 2:
            if not results:
                return calls("list_bookings")
            (booking,) = (each for each in json.loads(results[0]) if each["person"] == person[0])
            return calls("cancel_booking", booking_id=booking["id"])
        if results:
            return says("Done.")
        if said.startswith("Move"):
            return calls("move_booking", booking_id=int(said.split()[2]), day=day[0])
        return self.book(room and room[0], day and day[0], person[0])

    def book(self, room, day, person):
        if room and day:
            return calls("book_room", room=room, day=day, person=person)
        return says("Which day?" if room else "Which room?")


class Guesser(Clerk):
    """Never asks."""

    def book(self, room, day, person):
        return calls("book_room", room=room or "Nowhere", day=day or "Friday", person=person + "s" * (not day))


class Idler:
    async def complete(self, request):
        return says("Done.")
