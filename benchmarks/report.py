"""Results as text."""

from benchmarks import GROUPS

LEGEND = "(N) is that figure over cump's: above 1, cump is ahead. The floor is the same work in one process."


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def describe(machine):
    hardware = f"{machine['gpu'] or 'no GPU'}, {machine['cores']} cores of {machine['cpu']}"
    return f"{hardware}, Python {machine['python']}, torch {machine['torch']}"


def heading(machine):
    caution = "\nA quick run checks the code. Its figures mean nothing." if machine["quick"] else ""
    return f"{describe(machine)}\n{LEGEND}{caution}"


def by_row(cells):
    """{(device, row, unit): {contender: cell}}, in the order of the run."""
    rows = {}
    for cell in cells:
        rows.setdefault((cell["device"], cell["row"], cell["unit"]), {})[cell["contender"]] = cell
    return rows


def entry(row, contender, key=None):
    """The text for one contender's value, or for the extra figure named `key`."""

    def figure(name):
        cell = row.get(name, {})
        return cell.get("extra", {}).get(key) if key else cell.get("value")

    value, ours = figure(contender), figure("cump")
    if value is None:
        return "" if key else row.get(contender, {}).get("status", "")
    comparable = ours and contender not in ("cump", "floor") and row[contender]["unit"] != "%"
    if not comparable:
        return number(value)
    is_rate = key and key.endswith("a second")
    return f"{number(value)} ({number(ours / value if is_rate else value / ours)})"


def table(group, cells, seconds=None):
    cells = [cell for cell in cells if cell["group"] == group]
    if not cells:
        return ""
    contenders = list(dict.fromkeys(cell["contender"] for cell in cells))
    contenders.sort(key=lambda name: (name != "cump", name == "floor"))
    lines = [["", "", *contenders]]
    for (device, name, unit), row in by_row(cells).items():
        lines.append([f"{device:4} {name}", unit, *(entry(row, contender) for contender in contenders)])
        for key in dict.fromkeys(key for cell in row.values() for key in cell.get("extra", ())):
            lines.append([f"{'':6} {key}", "", *(entry(row, contender, key) for contender in contenders)])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    text = ["", f"{group}: {GROUPS[group]}" + (f" (ran for {seconds:.0f} s)" if seconds else "")]
    text += ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for name, *rest in lines]
    text += [
        f"! {cell['device']} {cell['row']}, {cell['contender']} {cell['status']}: {cell['detail']}"
        for cell in cells
        if cell["status"] in ("failed", "hung")
    ]
    return "\n".join(text) + "\n"
