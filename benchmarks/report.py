"""The comparison's figures, by engine and then by workload, as a table and as a chart."""

from html import escape

Figures = dict[str, dict[str, float]]
TITLES = {
    "approvals": "approvals, runs/s",
    "steps": "steps in a row, /s",
    "fanout": "fanout, steps/s",
    "inbox": "inbox, payloads/s",
    "wake": "wake, median ms",
    "parked": "parked, KiB a run",
}
CHARTED = ("approvals", "steps", "fanout", "inbox")
UNCHARTED = ("floor", "slow", "ordinary", "elsewhere")
LOCAL_PEERS = ("Restate", "DBOS", "DBOS, PostgreSQL", "duroxide", "vercel-workflow")
LEADS = {
    "On SQLite, over the best peer": ("tarry", LOCAL_PEERS),
    "On SQLite, with the worker elsewhere": ("tarry, worker elsewhere", LOCAL_PEERS),
    "On SQLite, for ordinary programs": ("tarry, ordinary", LOCAL_PEERS),
    "On PostgreSQL, over DBOS on the same server": ("tarry, PostgreSQL", ["DBOS, PostgreSQL"]),
    "On PostgreSQL, for ordinary programs": ("tarry, ordinary, PostgreSQL", ["DBOS, PostgreSQL"]),
    "1 ms away, over DBOS as far away": ("tarry, 1 ms away", ["DBOS, 1 ms away"]),
    "1 ms away, with the worker elsewhere": (
        "tarry, 1 ms away, worker elsewhere",
        ["DBOS, 1 ms away"],
    ),
    "With a slow fsync, over DBOS on SQLite": ("tarry, slow fsync", ["DBOS, slow fsync"]),
}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 430, 135, 225, 22


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 20 else f"{value:.2g}"


def table(figures: Figures) -> str:
    lines = [f"| | {' | '.join(TITLES.values())} |", "|---" + "|--:" * len(TITLES) + "|"]
    for name, values in figures.items():
        lines.append(f"| {name} | {' | '.join(number(values.get(load)) for load in TITLES)} |")
    return "\n".join(lines) + "\n"


def leads(figures: Figures) -> str:
    loads = (*CHARTED, "wake")
    lines = [f"| tarry's lead | {' | '.join(loads)} |", "|---" + "|--:" * len(loads) + "|"]
    for title, (own, peers) in LEADS.items():
        if own in figures and (rivals := [figures[name] for name in peers if name in figures]):
            cells = (_lead(load, figures[own], rivals) for load in loads)
            lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _lead(load: str, own: dict[str, float], rivals: list[dict[str, float]]) -> str:
    if load not in own:
        return ""
    lead = min((own[load] / each[load]) ** (-1 if load == "wake" else 1) for each in rivals)
    return f"{lead:.{0 if lead >= 10 else 1}f}\N{MULTIPLICATION SIGN}"


def chart(figures: Figures) -> str:
    shown = [name for name in figures if not any(w in name for w in UNCHARTED)]
    panel_height = ROW_HEIGHT * len(shown) + 46
    parts = []
    for place, workload in enumerate(CHARTED):
        x, y = 12 + place % 2 * PANEL_WIDTH, 26 + place // 2 * panel_height
        parts.append(f'<text x="{x}" y="{y}" font-weight="700">{TITLES[workload]}</text>')
        ranked = sorted(((figures[name][workload], name) for name in shown), reverse=True)
        for row, (value, name) in enumerate(ranked, 1):
            top, left = y + row * ROW_HEIGHT, x + LABEL_WIDTH
            width = max(BAR_WIDTH * value / ranked[0][0], 1)
            colour = "#2563eb" if name.startswith("tarry") else "#9ca3af"
            parts += [
                f'<text x="{left - 8}" y="{top}" text-anchor="end">{escape(name)}</text>',
                f'<path d="M{left} {top - 12}h{width:.1f}v15H{left}z" fill="{colour}"/>',
                f'<text x="{left + width + 6:.1f}" y="{top}">{number(value)}</text>',
            ]
    size = f'width="{2 * PANEL_WIDTH + 12}" height="{2 * panel_height + 6}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font:13px sans-serif">',
            f'<rect {size} rx="8" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
