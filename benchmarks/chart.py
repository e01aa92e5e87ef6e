"""The frame of the benchmarks' SVG charts: a score against tokens."""

from collections.abc import Mapping

WIDTH, HEIGHT, MARGIN = 640, 340, 56


class Chart:
    """The tokens run from 0 to `most`, and the score from `low` to `high`. `right` is the room beside the plot."""

    def __init__(self, most: int, low: float, high: float, right: int) -> None:
        self._most, self._low, self._high, self._right = most, low, high, right
        self.parts: list[str] = []

    def x(self, tokens: float) -> float:
        return round(MARGIN + (WIDTH - MARGIN - self._right) * tokens / self._most, 1)

    def y(self, score: float) -> float:
        return round(HEIGHT - MARGIN - (HEIGHT - MARGIN - 36) * (score - self._low) / (self._high - self._low), 1)

    def text(self, across: float, down: float, words: str, anchor: str = "middle", colour: str = "black") -> None:
        self.parts.append(f'<text x="{across}" y="{down}" text-anchor="{anchor}" fill="{colour}">{words}</text>')

    def axes(self, title: str, below: str, step: int, levels: Mapping[float, str], dark: float | None = None) -> None:
        """A number for each `step` of tokens, and a labelled line at each of the `levels`, of which one may be dark."""
        self.text(8, 18, title, "start")
        self.text(WIDTH / 2, HEIGHT - 10, below)
        for tokens in range(0, self._most + 1, step):
            self.text(self.x(tokens), HEIGHT - 32, f"{tokens:,}")
        for score, label in levels.items():
            colour = "#555" if score == dark else "#ddd"
            self.parts.append(f'<path d="M{MARGIN} {self.y(score)}H{self.x(self._most)}" stroke="{colour}"/>')
            self.text(MARGIN - 8, self.y(score) + 4, label, "end")

    def svg(self) -> str:
        head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" style="font: 12px sans-serif">'
        return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *self.parts, "</svg>\n"])
