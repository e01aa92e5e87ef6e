"""Put the page together. Its policy allows one style sheet and one script, by their hashes, and no request."""

import base64
import hashlib
from pathlib import Path

import jinja2

from engine.core.literals import encodable
from engine.core.version import __version__
from engine.evaluation.page import attempts, charts, tables
from engine.evaluation.page.figures import amount, interval, metrics, ranked, words
from engine.evaluation.results import FORMAT_VERSION, Results

_HERE = Path(__file__).parent


def render(results: Results) -> str:
    style, script = _joined("page.css", "tree.css"), _joined("tree.js", "controls.js", "attempts.js")
    runs = ranked(results)
    by_subset = metrics(score for row in results.rows for score in row.subsets.values())
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"words": words, "amount": amount, "interval": interval, "percent": charts.percent}
    page = environment.get_template("page.html").render(
        results=results,
        version=__version__,
        format_version=FORMAT_VERSION,
        policy=f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
        style=style,
        script=script,
        runs=runs,
        leaderboard=tables.leaderboard(runs, results),
        spending=tables.spending(runs),
        comparisons=tables.comparisons(runs, results.comparisons),
        subsets=[
            {
                "metric": metric,
                "bars": charts.subset_bars(runs, results.subsets, metric),
                "radar": charts.radar(runs, results.subsets, metric),
                "table": tables.subsets(runs, results.subsets, metric),
            }
            for metric in by_subset
        ],
        scatter=charts.scatter(runs),
        failures=charts.failure_bars(runs),
        attempts=attempts.pack(results.queries),
    )
    return encodable(page)


def _joined(*names: str) -> str:
    return "\n".join((_HERE / "static" / name).read_text(encoding="utf-8") for name in names)


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
