"""A suite of your own: `toolgrove infer --task examples/suite.py:LAMPS …`"""

from engine import Case, Step, Suite, Tool, action


class Lamps(Tool):
    def __init__(self):
        self.lit = set()

    @action(irreversible=False)
    def switch_on(self, lamp: int) -> str:
        """Switch on one lamp."""
        self.lit.add(lamp)
        return "on"

    def read_state(self):
        return sorted(self.lit)


def draw(dice, split):
    while True:
        a, b = sorted(dice.sample(range(100) if split == "train" else range(100, 200), 2))
        steps = [Step("switch_on", {"lamp": a}), Step("switch_on", {"lamp": b})]
        yield Case(f"Switch on lamps {a} and {b}.", state=[a, b], steps=steps)


LAMPS = Suite(draw=draw, environment=lambda case: Lamps())
