"""What every benchmark shares: its arguments, its saved results, its tables and axes."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from matplotlib.ticker import LogLocator


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder of data sets; see docs/benchmarks")
    parser.add_argument("--out", type=Path, default=Path("results"), help="where plots go")
    return parser


def remembered(path: Path, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The result of ``work``, saved as JSON so that a long benchmark can resume."""
    if not path.exists():
        result = json.dumps(work(*args, **kwargs))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(result)
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def plain_ticks(axes: Any) -> None:
    """Matplotlib's own labels run into each other on a short logarithmic axis."""
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
