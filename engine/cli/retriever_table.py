"""Two retrievers' figures, side by side."""

from typing import Any

from engine.core.terminal import printable


def print_comparison(title: str, subsets: dict[str, Any]) -> None:
    """Plain columns, so that nothing is cut in a narrow terminal or a job's log."""
    print(printable(title) + "; points, with 95% intervals")
    blocks = []
    for name, subset in subsets.items():
        rows = {key: figures for key, figures in subset.items() if key != "queries"}
        block = [[f"{printable(name)} ({subset['queries']})", *rows["difference"]]]
        for key, figures in rows.items():
            block.append([f"  {key}", *(_cell(each, "+" * (key == "difference")) for each in figures.values())])
        blocks.append(block)
    widths = [max(map(len, column)) for column in zip(*(row for block in blocks for row in block), strict=True)]
    for block in blocks:
        print()
        for row in block:
            print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(figure: dict[str, Any], sign: str) -> str:
    value = f"{figure['value']:{sign}.1f}"
    return value if figure["low"] is None else f"{value} [{figure['low']:.1f}, {figure['high']:.1f}]"
