"""Thirty tasks on the rooms service. Start that, and then run `toolgrove infer --task examples/rooms/suite.py:ROOMS …`.

Of each five, one is checked by its answer and four by the bookings that are left. One of those lacks a detail, which
the user gives only to an agent that has not acted on a guess.
"""

import os

import httpx

from engine import Case, Step, Suite, UserTurn

URL = os.environ.get("ROOMS_URL", "http://127.0.0.1:8321")
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
NAMES = {"train": ["Alder", "Birch", "Cedar", "Maple"], "test": ["Amber", "Coral", "Flint", "Onyx"]}
PEOPLE = {"train": ["Finance", "Legal", "Support", "Design"], "test": ["Sales", "Research", "Marketing", "Security"]}


def draw(dice, split):
    while True:
        yield from five_tasks(dice, split)


def five_tasks(dice, split):
    names, people, days = (dice.sample(each, len(each)) for each in (NAMES[split], PEOPLE[split], DAYS))
    rooms = [[name, seats, dice.randint(1, 5)] for name, seats in zip(names, dice.sample(range(6, 40), 4), strict=True)]
    bookings = [[key, names[i], days[i], people[i]] for i, key in enumerate(dice.sample(range(100, 900), 3))]
    (key, room, _, person), others = bookings[0], [booking[1:] for booking in bookings[1:]]
    before, setup = [bookings[0][1:], *others], {"rooms": rooms, "bookings": bookings}

    def case(question, after, *steps, **more):
        return Case(question, state=sorted(after), steps=steps, setup=setup, **more)

    look = Step("get_room", {"name": room})
    yield case(f"How many seats does the room {room} have?", before, look, answer=rooms[0][1])
    new = {"room": names[3], "day": days[3], "person": people[3]}
    book, booked = Step("book_room", new), [*before, list(new.values())]
    yield case("Book the room {room} for {person} on {day}.".format_map(new), booked, book)
    move = Step("move_booking", {"booking_id": key, "day": days[4]})
    yield case(f"Move booking {key} to {days[4]}.", [[room, days[4], person], *others], move)
    cancel = Step("list_bookings"), Step("cancel_booking", {"booking_id": key})
    yield case(f"Cancel the booking that {person} has.", others, *cancel)
    vague, detail = dice.choice(
        [("Book the room {room} for {person}.", "On {day}, please."), ("Book a room for {person} on {day}.", "{room}.")]
    )
    yield case(vague.format_map(new), booked, book, turns=[UserTurn(detail.format_map(new), if_asked=True)])


def set_up(case):
    httpx.put(f"{URL}/test/contents", json=case.setup).raise_for_status()


def read_state(case):
    bookings = httpx.get(f"{URL}/bookings").raise_for_status().json()
    return sorted([each["room"], each["day"], each["person"]] for each in bookings)


ROOMS = Suite(draw=draw, size=30, openapi=f"{URL}/openapi.json", set_up=set_up, read_state=read_state)
