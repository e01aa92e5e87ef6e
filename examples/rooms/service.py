"""A small service that books meeting rooms, in FastAPI and SQLite: `python examples/rooms/service.py [PORT]`.

The routes under /test are for the suite. They are left out of the OpenAPI spec, so no model is offered them.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

Day = Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
SCHEMA = """
drop table if exists rooms;
drop table if exists bookings;
create table rooms (name text primary key collate nocase, seats integer, floor integer);
create table bookings (id integer primary key, room text, day text, person text, unique (room, day));
"""


class Booking(BaseModel):
    room: str = Field(description="The name of the room.")
    day: Day = Field(description="The day of the week.")
    person: str = Field(description="Who the room is for.")


class Move(BaseModel):
    day: Day = Field(description="The new day.")


class Contents(BaseModel):
    rooms: list[tuple[str, int, int]]
    bookings: list[tuple[int, str, Day, str]]


def build(database: Path) -> FastAPI:
    app = FastAPI(title="Rooms", generate_unique_id_function=lambda route: route.name)

    def run(statement: str, *values: object) -> list[dict]:
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.row_factory = sqlite3.Row
            try:
                return [dict(row) for row in connection.execute(statement, values)]
            except sqlite3.IntegrityError:
                raise HTTPException(409, "The room is taken on that day.") from None

    def only(rows: list[dict], kind: str) -> dict:
        if not rows:
            raise HTTPException(404, f"There is no such {kind}.")
        return rows[0]

    @app.get("/rooms/{name}")
    def get_room(name: str) -> dict:
        """The seats and the floor of a room."""
        return only(run("select * from rooms where name = ?", name), "room")

    @app.get("/bookings")
    def list_bookings() -> list[dict]:
        """Every booking, with its id, room, day and person."""
        return run("select * from bookings")

    @app.post("/bookings")
    def book_room(booking: Booking) -> dict:
        """Book a room for a person on a day."""
        values = get_room(booking.room)["name"], booking.day, booking.person.title()
        return run("insert into bookings (room, day, person) values (?, ?, ?) returning *", *values)[0]

    @app.patch("/bookings/{booking_id}")
    def move_booking(booking_id: int, move: Move) -> dict:
        """Move a booking to another day."""
        return only(run("update bookings set day = ? where id = ? returning *", move.day, booking_id), "booking")

    @app.delete("/bookings/{booking_id}")
    def cancel_booking(booking_id: int) -> dict:
        """Cancel a booking."""
        return only(run("delete from bookings where id = ? returning *", booking_id), "booking")

    @app.put("/test/contents", include_in_schema=False)
    def replace_contents(contents: Contents) -> None:
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.executescript(SCHEMA)
            connection.executemany("insert into rooms values (?, ?, ?)", contents.rooms)
            connection.executemany("insert into bookings values (?, ?, ?, ?)", contents.bookings)

    replace_contents(Contents(rooms=[], bookings=[]))
    return app


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        port = int(sys.argv[1]) if sys.argv[1:] else 8321
        uvicorn.run(build(Path(folder, "rooms.db")), host="127.0.0.1", port=port, log_level="warning")
