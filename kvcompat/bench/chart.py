"""The charts of `kvcompat bench`."""

from pathlib import Path
from typing import Any

from kvcompat.errors import CacheError

Rows = list[dict[str, Any]]


def new_figure(path: str) -> Any:
    """Made before the benchmark runs, so that a bad path does not cost its results."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise CacheError("a chart needs matplotlib; install it, or kvcompat's extra [chart]") from None
    if Path(path).suffix not in (".png", ".svg", ".pdf") or not Path(path).parent.is_dir():
        raise CacheError(f"cannot draw to {path}: name a .png, .svg or .pdf file in a folder that exists")
    return Figure(figsize=(8.5, 5.5), layout="constrained")


def draw(figure: Any, rows: Rows, title: str, path: str) -> None:
    axes = figure.subplots()
    (_recall if "recalled" in rows[0] else _speed if "speed-up" in rows[0] else _stream)(axes, rows)
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, fontsize="small")
    figure.savefig(path, dpi=90)


def _speed(axes: Any, rows: Rows) -> None:
    rows = [{"workload": f"{row.get('operation')}, {row.get('tokens')}", "dtype": "speed-up", **row} for row in rows]
    titles, dtypes = (list(dict.fromkeys(row[name] for row in rows)) for name in ("workload", "dtype"))
    height = 0.8 / len(dtypes)
    for index, dtype in enumerate(dtypes):
        mine = [row for row in rows if row["dtype"] == dtype]
        places = [titles.index(row["workload"]) - 0.4 + (index + 0.5) * height for row in mine]
        axes.bar_label(axes.barh(places, [row["speed-up"] for row in mine], height, label=dtype), fontsize="small")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(titles)), titles)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over the fastest stock cache")


def _recall(axes: Any, rows: Rows) -> None:
    lines: dict[str, Rows] = {}
    for row in rows:
        lines.setdefault(row["method"] + (", ratio=" if row["ratio"] else ""), []).append(row)
    for index, (label, points) in enumerate(lines.items()):
        sizes, shares = ([row[name] for row in points] for name in ("bytes per token", "recall %"))
        errors = [[abs(row["recall %, 95% CI"][end] - row["recall %"]) for row in points] for end in (0, 1)]
        axes.errorbar(sizes, shares, errors, fmt="os"[index // 10 % 2] + "-", elinewidth=0.6, capsize=2, label=label)
    axes.set(xscale="log", xlabel="bytes held per token of context", ylabel="codes recalled, %, with 95% intervals")


def _stream(axes: Any, rows: Rows) -> None:
    for name in ("perplexity", "recomputed"):
        axes.plot([row["tokens"] for row in rows], [row[name] for row in rows], "o-", label=name)
    axes.set(xlabel="tokens streamed", ylabel="perplexity")
