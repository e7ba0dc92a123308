"""The throughput figures as the tables of docs/performance.md."""

from __future__ import annotations

from typing import Any

from matplotlib.ticker import EngFormatter


def _short(number: float) -> str:
    return EngFormatter(sep="")(float(f"{number:.3g}"))


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows))


def tables(throughput: dict[str, Any]) -> str:
    figures = throughput["figures"]
    ratios: dict[str, dict[str, str]] = {}
    for row in throughput["ratios"]:
        cell = f"{row['ratio']:.2g}" if row["ratio"] < 10 else f"{row['ratio']:.0f}"
        peers = " or ".join(peer.split()[1] for peer in row["peers"])
        ratios.setdefault(f"{row['ours']} ÷ {peers}", {})[row["workload"]] = cell
    made = [_table(["ratio", *figures], [[k, *(v.get(w, "") for w in figures)] for k, v in ratios.items()])]
    labels = dict.fromkeys(label for found in figures.values() for label in found)
    for action in ("write", "read"):
        rows = []
        for label in [label for label in labels if label.startswith(action)]:
            bars = [found.get(label) for found in figures.values()]
            rates = [f"{_short(b['median'])} ({_short(b['low'])}-{_short(b['high'])})" if b else "" for b in bars]
            peaks = (max(bar[key] for bar in bars if bar) >> 20 for key in ("client_bytes", "server_bytes"))
            rows.append([label.split(" ", 1)[1], *rates, " + ".join(str(peak) for peak in peaks if peak)])
        made.append(_table([f"{action}, samples/s", *figures, "peak MiB"], rows))
    return "\n\n".join(made)
