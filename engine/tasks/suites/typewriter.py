"""Type a word, one call a letter. The paper is the state. No test word is ever a training word."""

import random
import string
from collections.abc import Callable, Iterator
from functools import partial

from engine.core.tools import derive_seed
from engine.tasks.suite import Case, Split, Step, Suite
from engine.tools.function import action
from engine.tools.tool import Tool

_WORDS = (  # noqa: SIM905
    "ant arm bag bee box bus cow cup egg elk fan fig fox gum hat ice ink jam jar jet key kit leg map mud net oak "
    "owl pen pig rug sky toy van web yak zip bell boat cake coin door drum fern fish frog gate goat harp iron "
    "jazz kite lamp leaf milk moon nest oven pear quiz rain roof ship snow tent vase wolf yarn zinc acorn apple "
    "brick chalk cloud daisy eagle flute grape honey igloo jelly knife lemon maple night otter piano queen river "
    "spoon tiger uncle voice wheat zebra anchor bridge candle dragon engine forest garlic hammer island jacket "
    "kettle lizard magnet needle oyster pepper quartz rabbit saddle tunnel violin walnut yellow zipper"
).split()
_MAX_LETTERS = 8
_VOWELS = "aeiou"
_CONSONANTS = [letter for letter in string.ascii_lowercase if letter not in _VOWELS]


class Typewriter(Tool):
    def __init__(self) -> None:
        super().__init__()
        self.paper = ""

    def read_state(self) -> str:
        return self.paper


class OneKey(Typewriter):
    @action(irreversible=False)
    def type_letter(self, letter: str) -> str:
        """Type one letter. Returns the paper."""
        if len(letter) != 1:
            raise ValueError("give exactly one letter")
        self.paper += letter
        return self.paper


def _key(letter: str) -> Callable[[Typewriter], str]:
    def press(self: Typewriter) -> str:
        self.paper += letter
        return self.paper

    press.__name__, press.__doc__ = letter, f"Type {letter}."
    return action(irreversible=False)(press)


Keyboard = type("Keyboard", (Typewriter,), {letter: _key(letter) for letter in string.ascii_lowercase})


def _case(word: str, *, one_tool: bool) -> Case:
    steps = []
    for index, letter in enumerate(word):
        thought = f"{word} is {' '.join(word)}. Letter {index + 1} is {letter}."
        steps.append(Step("type_letter", {"letter": letter}, thought) if one_tool else Step(letter, {}, thought))
    return Case(f"Type the word {word}.", state=word, steps=tuple(steps))


def _invented(dice: random.Random) -> str:
    letters = range(dice.randint(2, _MAX_LETTERS))
    return "".join(dice.choice(_VOWELS if index % 2 else _CONSONANTS) for index in letters)


def _draw(dice: random.Random, split: Split, *, one_tool: bool) -> Iterator[Case]:
    """Real words are few, so a long run has more and more invented ones."""
    while True:
        word = dice.choice(_WORDS) if dice.random() < 0.75 else _invented(dice)
        if (derive_seed(word) % 3 == 0) == (split == "test"):
            yield _case(word, one_tool=one_tool)


def _suite(environment: Callable[[], Typewriter], *, one_tool: bool) -> Suite:
    return Suite(
        draw=partial(_draw, one_tool=one_tool),
        environment=lambda case: environment(),
        system="You type a word on a typewriter, one letter a call. A typed letter cannot be erased.\n"
        "When the paper shows the word, call Finish. If it shows a wrong letter, give up.",
        examples=[_case(word, one_tool=one_tool) for word in ("up", "wind", "red")],
        depth=3 * _MAX_LETTERS + 1,
        coached=True,
    )


ONE_TOOL = _suite(OneKey, one_tool=True)
TOOL_PER_LETTER = _suite(Keyboard, one_tool=False)
