"""Follow ids through tables of ships, people and ports. Each case has its own rows, and test names are unseen."""

import random
from collections.abc import Iterator
from typing import Any

from engine.tasks.suite import Case, Split, Step, Suite
from engine.tools.function import observation
from engine.tools.tool import Tool

_ROWS = 4
_NAMES = {
    "train": {
        "ship": "Heron Comet Marlin Aurora Thistle Falcon Breeze Pilgrim Otter Beacon Willow Ranger",
        "person": "Ada Bruno Chen Dara Emil Farah Gita Hugo Ines Jonas Keiko Liam",
        "port": "Brest Oban Cork Bergen Porto Genoa Riga Malmo Cadiz Split Ghent Kiel",
        "cargo": "salt timber wool coffee copper rice paper glass tea coal",
    },
    "test": {
        "ship": "Petrel Meteor Dolphin Juniper Sparrow Nomad Lantern Orchid Voyager Pelican",
        "person": "Mona Nils Omar Priya Quinn Rosa Sven Tariq Uma Vera",
        "port": "Dover Turku Naples Lisbon Odense Bilbao Gdansk Tangier Varna Nantes",
        "cargo": "sugar marble cotton cocoa steel barley rubber olives",
    },
}
_Rows = dict[str, dict[str, Any]]


class Fleet(Tool):
    def __init__(self, ships: _Rows, people: _Rows, ports: _Rows) -> None:
        super().__init__()
        self._tables = {"ship": ships, "person": people, "port": ports}

    @observation
    def find_ship(self, name: str) -> str:
        """A ship's id."""
        ids = {row["name"]: key for key, row in self._tables["ship"].items()}
        if name.title() not in ids:
            raise LookupError(f"no ship has this name; there are {', '.join(ids)}")
        return ids[name.title()]

    @observation
    def get_cargo(self, ship_id: str) -> str:
        """A ship's cargo."""
        return self._row("ship", ship_id)["cargo"]

    @observation
    def get_captain(self, ship_id: str) -> str:
        """The person id of a ship's captain."""
        return self._row("ship", ship_id)["captain"]

    @observation
    def get_destination(self, ship_id: str) -> str:
        """The id of the port that a ship sails to."""
        return self._row("ship", ship_id)["destination"]

    @observation
    def get_person_name(self, person_id: str) -> str:
        """A person's name."""
        return self._row("person", person_id)["name"]

    @observation
    def get_home(self, person_id: str) -> str:
        """The id of the port where a person lives."""
        return self._row("person", person_id)["home"]

    @observation
    def get_port_name(self, port_id: str) -> str:
        """A port's name."""
        return self._row("port", port_id)["name"]

    def _row(self, table: str, key: str) -> dict[str, Any]:
        if key not in self._tables[table]:
            raise LookupError(f"no {table} has this id")
        return self._tables[table][key]


# For each tool: its parameter, and how a thought names its result.
_HOPS = {
    "find_ship": ("name", "the id of"),
    "get_cargo": ("ship_id", "the cargo of"),
    "get_captain": ("ship_id", "the captain of"),
    "get_destination": ("ship_id", "the destination of"),
    "get_person_name": ("person_id", "the name of person"),
    "get_home": ("person_id", "the home of"),
    "get_port_name": ("port_id", "the name of port"),
}
# The hops after find_ship, and ways to ask for their end.
_QUESTIONS = {
    ("get_cargo",): ("What does the {} carry?", "What is the cargo of the {}?"),
    ("get_captain", "get_person_name"): ("Who is the captain of the {}?", "Name the captain of the {}."),
    ("get_destination", "get_port_name"): ("Where does the {} sail to?", "Name the destination of the {}."),
    ("get_captain", "get_home", "get_port_name"): (
        "Where does the captain of the {} live?",
        "Name the home of the captain of the {}.",
    ),
}


def _tables(dice: random.Random, split: Split) -> dict[str, _Rows]:
    def table(kind: str, prefix: str) -> _Rows:
        numbers, names = dice.sample(range(10, 100), _ROWS), dice.sample(_NAMES[split][kind].split(), _ROWS)
        return {f"{prefix}{number}": {"name": name} for number, name in zip(numbers, names, strict=True)}

    ships, people, ports = table("ship", "S"), table("person", "C"), table("port", "P")
    for person in people.values():
        person["home"] = dice.choice(list(ports))
    for ship, captain in zip(ships.values(), dice.sample(list(people), _ROWS), strict=True):
        elsewhere = [port for port in ports if port != people[captain]["home"]]
        cargo = dice.choice(_NAMES[split]["cargo"].split())
        ship |= {"cargo": cargo, "captain": captain, "destination": dice.choice(elsewhere)}
    return {"ships": ships, "people": people, "ports": ports}


def _case(tables: dict[str, _Rows], ship: str, hops: tuple[str, ...], wording: str) -> Case:
    fleet, value, steps = Fleet(**tables), ship, []
    question = wording.format(ship)
    for name in ("find_ship", *hops):
        parameter, result = _HOPS[name]
        steps.append(Step(name, {parameter: value}, f"{question} I need {result} {value}."))
        value = getattr(fleet, name)(value)
    return Case(question, answer=value, steps=tuple(steps), setup=tables)


def _draw(dice: random.Random, split: Split) -> Iterator[Case]:
    while True:
        tables = _tables(dice, split)
        hops = dice.choice(list(_QUESTIONS))
        ship = dice.choice(list(tables["ships"].values()))["name"]
        yield _case(tables, ship, hops, dice.choice(_QUESTIONS[hops]))


def _examples() -> Iterator[Case]:
    tables = _tables(random.Random(0), "train")
    for ship, (hops, wordings) in zip(tables["ships"].values(), reversed(_QUESTIONS.items()), strict=True):
        yield _case(tables, ship["name"], hops, wordings[0])


SUITE = Suite(
    draw=_draw,
    environment=lambda case: Fleet(**case.setup),
    system="You answer questions about ships by calling functions. Never guess an id or a name: look it up.\n"
    "Then call Finish with the one word that was asked for, not with an id.",
    examples=list(_examples()),
    depth=3 * (max(map(len, _QUESTIONS)) + 2) + 1,
    coached=True,
)
