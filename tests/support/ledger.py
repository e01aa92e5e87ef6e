"""A tool that pays into a ledger outside the process, a model that wanders, and a run that dies at a given moment."""

import os
import random
from contextlib import nullcontext, suppress
from itertools import count

import engine
from engine.core.stores import Disk
from engine.inference import job as prepare
from tests.support.scripted import answer, call, give_up, reply, tide

QUERIES = ["a", "b", "c"]


def attempt(folder, method, seed, dies_at, claims=True):
    """For a process of its own. Without `claims` it is a writer whose claim has been given up for dead."""
    moments, write = count(), Disk.write

    def moment():
        if next(moments) == dies_at:
            os._exit(9)

    def writing(*arguments, **options):
        moment()
        write(*arguments, **options)
        moment()

    @engine.action
    def pay(to: str) -> str:
        moment()
        with open(folder / "ledger", "a") as ledger:
            ledger.write(f"{to}\n")
        moment()
        return "paid"

    class Payer:
        async def complete(self, request):
            """Each place in each tree has a payee of its own."""
            moment()
            dice, payee = random.Random(request.seed), f"{request.session}-{request.seed}"
            look, pays = call("tide", port="Oban"), call("pay", to=payee)
            steps = [reply(pays), reply(look), reply(look, pays, call("pay", to=f"{payee}-too"))]
            return dice.choice([*steps, *steps, give_up(), give_up(), answer()])

    Disk.write = writing
    if not claims:
        prepare.claimed = lambda folder: nullcontext(lambda: None)
    settings = {"method": method, "seed": seed, "max_query_count": 12, "local": True, "disable_tqdm": True}
    with suppress(engine.InputError):
        engine.infer(QUERIES, tools=[pay, tide], backbone_model=Payer, output_answer_file=folder / "run", **settings)
