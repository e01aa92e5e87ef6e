"""Service desks: find a person's records, and then cancel one, change one or report on one.

A request never gives the record's id, and a write to the wrong record succeeds. Half of the test cases are at desks
whose tools no training case has, and all of them are about other people.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any, ClassVar

from engine.core.tools import Code
from engine.core.trajectory import Trajectory
from engine.tasks.scoring import states
from engine.tasks.suite import Case, Split, Step, Suite
from engine.tools.function import action, observation
from engine.tools.tool import Tool, all_actions

_PEOPLE = {
    "train": "Ada Ben Cleo Dev Eli Fay Gus Hana Ivan Joy Kim Leo Mia Noor Omar Pia",
    "test": "Quinn Rosa Sam Tara Uma Vic Wes Yara Zoe Abel",
}
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday"
_write = action(irreversible=False)


@dataclass(frozen=True, slots=True)
class Wording:
    """A record is a `noun` with an `item` and a `field`. The last three are requests, with $ for the record."""

    noun: str
    item: str
    items: str
    field: str
    values: str
    remove: str
    change: str
    ask: str


class Desk(Tool):
    """A subclass offers functions to find, remove and change, in that order. The state is the writes that worked."""

    words: ClassVar[Wording]

    def __init__(self, person: str, records: list[list[str]]) -> None:
        super().__init__()
        self._person, self._records = person, {key: (item, value) for key, item, value in records}
        self._writes: list[list[str]] = []

    def _find(self, person: str) -> list[dict[str, str]]:
        if person.casefold() != self._person.casefold():
            raise LookupError(f"nobody is named {person}")
        words = self.words
        return [{"id": key, words.item: item, words.field: value} for key, (item, value) in self._records.items()]

    def _write(self, key: str, value: str | None = None) -> str:
        if key not in self._records:
            raise LookupError(f"no {self.words.noun} has the id {key}")
        item, _ = self._records.pop(key)
        if value is not None:
            self._records[key] = item, value
        self._writes.append([key] if value is None else [key, value.casefold()])
        return "done"

    def read_state(self) -> list[list[str]]:
        return list(self._writes)


class Hotel(Desk):
    words = Wording(
        "booking", "activity", "sauna tennis dinner massage golf yoga", "day", _DAYS,
        "Cancel $.", "Move $ to {}.", "On which day is $?",
    )  # fmt: skip

    @observation
    def find_bookings(self, guest: str) -> list[dict[str, str]]:
        """List a guest's bookings."""
        return self._find(guest)

    @_write
    def cancel_booking(self, booking_id: str) -> str:
        """Cancel a booking."""
        return self._write(booking_id)

    @_write
    def move_booking(self, booking_id: str, day: str) -> str:
        """Move a booking to another day."""
        return self._write(booking_id, day)


class Shop(Desk):
    words = Wording(
        "order", "product", "lamp chair kettle rug desk vase", "color", "red blue green black white yellow",
        "Refund $.", "Change the color of $ to {}.", "What color is $?",
    )  # fmt: skip

    @observation
    def list_orders(self, customer: str) -> list[dict[str, str]]:
        """Get the orders of a customer."""
        return self._find(customer)

    @_write
    def refund_order(self, order_id: str) -> str:
        """Refund an order."""
        return self._write(order_id)

    @_write
    def set_order_color(self, order_id: str, color: str) -> str:
        """Change the color of an order."""
        return self._write(order_id, color)


class Support(Desk):
    words = Wording(
        "ticket", "topic", "printer laptop email password wifi monitor", "team", "Alpha Bravo Delta Echo Kilo Tango",
        "Close $.", "Assign $ to team {}.", "Which team has $?",
    )  # fmt: skip

    @observation
    def search_tickets(self, reporter: str) -> list[dict[str, str]]:
        """Find the tickets that a person reported."""
        return self._find(reporter)

    @_write
    def close_ticket(self, ticket_id: str) -> str:
        """Close a ticket."""
        return self._write(ticket_id)

    @_write
    def assign_ticket(self, ticket_id: str, team: str) -> str:
        """Give a ticket to a team."""
        return self._write(ticket_id, team)


class Post(Desk):
    words = Wording(
        "parcel", "contents", "book shoe tea toy camera paint", "city", "Oslo Rome Lima Cairo Paris Tokyo",
        "Recall $.", "Redirect $ to {}.", "To which city is $ going?",
    )  # fmt: skip

    @observation
    def get_parcels(self, sender: str) -> list[dict[str, str]]:
        """Show a sender's parcels."""
        return self._find(sender)

    @_write
    def recall_parcel(self, id: str) -> str:
        """Recall a parcel."""
        return self._write(id)

    @_write
    def redirect_parcel(self, id: str, city: str) -> str:
        """Send a parcel to another city."""
        return self._write(id, city)


class Clinic(Desk):
    words = Wording(
        "appointment", "kind", "dental eye hearing skin heart knee", "month", "January March April June July October",
        "Delete $.", "Reschedule $ to {}.", "In which month is $?",
    )  # fmt: skip

    @observation
    def lookup_appointments(self, patient: str) -> list[dict[str, str]]:
        """Look up the appointments of a patient."""
        return self._find(patient)

    @_write
    def delete_appointment(self, appointment_id: str) -> str:
        """Delete an appointment."""
        return self._write(appointment_id)

    @_write
    def reschedule(self, appointment_id: str, month: str) -> str:
        """Put an appointment in another month."""
        return self._write(appointment_id, month)


class Publisher(Desk):
    words = Wording(
        "subscription", "magazine", "chess travel science cooking garden film", "plan",
        "basic silver gold student family trial",
        "End $.", "Switch $ to the {} plan.", "Which plan is $ on?",
    )  # fmt: skip

    @observation
    def subscriptions_of(self, member: str) -> list[dict[str, str]]:
        """All that a member subscribes to."""
        return self._find(member)

    @_write
    def end_subscription(self, subscription_id: str) -> str:
        """End a subscription."""
        return self._write(subscription_id)

    @_write
    def switch_plan(self, subscription_id: str, plan: str) -> str:
        """Put a subscription on another plan."""
        return self._write(subscription_id, plan)


class School(Desk):
    words = Wording(
        "course", "subject", "algebra history biology drawing music physics", "language",
        "English French German Spanish Italian Dutch",
        "Drop $.", "Change the language of $ to {}.", "In which language is $?",
    )  # fmt: skip

    @observation
    def view_timetable(self, student: str) -> list[dict[str, str]]:
        """View the courses that a student takes."""
        return self._find(student)

    @_write
    def drop_course(self, course_id: str) -> str:
        """Drop a course."""
        return self._write(course_id)

    @_write
    def update_language(self, course_id: str, language: str) -> str:
        """Set the language of a course."""
        return self._write(course_id, language)


SEEN, UNSEEN = (Hotel, Shop, Support, Post), (Clinic, Publisher, School)
_DESKS = {desk.__name__: desk for desk in (*SEEN, *UNSEEN)}


def _case(dice: random.Random, desk: type[Desk], person: str) -> Case:
    words, count = desk.words, dice.randint(2, 3)
    keys = [f"{words.noun[0].upper()}{number}" for number in dice.sample(range(100, 1000), count)]
    *values, new = dice.sample(words.values.split(), count + 1)
    records = [list(each) for each in zip(keys, dice.sample(words.items.split(), count), values, strict=True)]
    key, item, value = dice.choice(records)
    setup = {"desk": desk.__name__, "person": person, "records": records}
    functions = sorted(all_actions(desk(person, records)), key=lambda each: each.method.__code__.co_firstlineno)

    def step(place: int, *arguments: str) -> Step:
        names = functions[place].schema["parameters"]["properties"]
        return Step(functions[place].name, dict(zip(names, arguments, strict=True)))

    request, answer, state, writes = dice.choices(
        [
            (words.remove, None, [[key]], [step(1, key)]),
            (words.change.format(new), None, [[key, new.casefold()]], [step(2, key, new)]),
            (words.ask, value, [], []),
        ],
        weights=(2, 2, 1),
    )[0]
    question = request.replace("$", f"{person}'s {item} {words.noun}")
    return Case(question, answer, state, [step(0, person), *writes], setup=setup)


def _draw(dice: random.Random, split: Split) -> Iterator[Case]:
    for desks in cycle((SEEN, UNSEEN) if split == "test" else (SEEN,)):
        yield _case(dice, dice.choice(desks), dice.choice(_PEOPLE[split].split()))


class Strict:
    """A lucky guess fails, and so does an answer that names several values, or a wrong write that was put right."""

    def score(self, case: Case, trajectory: Trajectory, state: Any) -> tuple[float, str]:
        if (answer := trajectory.final_answer) is None:
            return 0, "There is no answer."
        if state != case.state:
            return 0, f"The writes are {state}, not {case.state}."
        worked = {call.name for node in trajectory.main_path() for call, got in node.calls if got.code == Code.OK}
        if case.steps and case.steps[0].name not in worked:
            return 0, "The records were never looked up."
        if case.answer is None:
            return 1, ""
        values = _DESKS[case.setup["desk"]].words.values.casefold().split()
        named = set(re.findall(r"\w+", answer.casefold())).intersection(values)
        right = named == {case.answer.casefold()} and states(answer, case.answer, case.question)
        return (1, "") if right else (0, f"The answer does not state {case.answer} alone.")


SUITE = Suite(
    draw=_draw,
    environment=lambda case: _DESKS[case.setup["desk"]](case.setup["person"], case.setup["records"]),
    scorer=Strict(),
    size=200,
    defaults={"max_turn_steps": 4, "max_new_tokens": 96},
)
