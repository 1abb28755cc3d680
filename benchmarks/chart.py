"""Results as a picture: a panel for each group and device, a bar for each contender, on a log axis."""

import sys

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from benchmarks import GROUPS, report

COLOURS = {"cump": "#0b7a75", "torch": "#e4572e", "stdlib": "#f0a07c"}
OTHER_COLOURS = ["#8d99ae", "#c3cad6", "#d9b44a", "#7d6b91"]
MEMORY = {"cuda": "CUDA memory", "cpu": "host memory"}


def duration(microseconds, _position=None):
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "µs")
    return f"{float(f'{microseconds / scale:.3g}'):g} {unit}"


def draw_panel(axes, cells, colours):
    rows = report.by_row(cells)
    handles = {}
    for position, row in enumerate(rows.values()):
        bars = {name: cell["value"] for name, cell in row.items() if name != "floor"}
        height = 0.8 / max(len(bars), 2)
        for index, (name, value) in enumerate(bars.items()):
            centre = position + (index - (len(bars) - 1) / 2) * height
            handles[name] = axes.barh(centre, value, 0.9 * height, color=colours[name])
            ratio = f"  {report.number(value / bars['cump'])}x" if name != "cump" and "cump" in bars else ""
            axes.text(1.1 * value, centre, duration(value) + ratio, va="center", fontsize=7)
        if "floor" in row:
            span = (position - 0.42, position + 0.42)
            handles["floor"] = axes.vlines(row["floor"]["value"], *span, color="black", linewidth=1)
    values = [cell["value"] for cell in cells]
    axes.set_xscale("log")
    axes.set_xlim(min(values) / 3, max(values) * 20)
    axes.xaxis.set_major_formatter(FuncFormatter(duration))
    axes.set_yticks(range(len(rows)), [name for _, name, _ in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    legend = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.06), "frameon": False, "fontsize": 8}
    axes.legend(handles.values(), handles, ncols=len(handles), columnspacing=1, handlelength=1, **legend)


def draw(results, path):
    panels = {}
    for cell in results["cells"]:
        if cell["status"] == "ok" and cell["unit"] == "us":
            panels.setdefault((cell["group"], cell["device"]), []).append(cell)
    if not panels:
        sys.exit("these results have no timed row to draw")
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(6 * columns, 4.6 * lines), layout="constrained")
    for index, ((group, device), cells) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, index)
        axes.set_title(f"{GROUPS[group]}: {MEMORY[device]}", fontsize=10)
        others = dict.fromkeys(cell["contender"] for cell in cells if cell["contender"] not in COLOURS)
        others.pop("floor", None)
        draw_panel(axes, cells, dict(zip(others, OTHER_COLOURS, strict=False)) | COLOURS)
    figure.supxlabel(f"Time for one, shorter is better. {report.describe(results['machine'])}", fontsize=8)
    figure.savefig(path, dpi=150)
