"""Writes the benchmark matrix's results between the markers of docs/performance.md, and plots them."""

import re


def format_label(test):
    size = int(test[1:])
    if test[0] == "d":
        return f"one stream, {size:,} deep" if size else "one stream"
    return f"prompt of {size:,}" if test[0] == "p" else f"{size} streams"


def format_cell(cell):
    ratio = cell["puna"] / cell["peer"]
    return f"{cell['puna']:.0f} / {cell['peer']:.0f} = **{ratio:.2f}x** ({cell['puna'] / cell['limit']:.0%})"


def format_table(models):
    if len(models) == 1:
        ((name, cells),) = models.items()
        rows = [["", name], *([format_label(test), format_cell(cell)] for test, cell in cells.items())]
    else:
        tests = list(dict.fromkeys(test for cells in models.values() for test in cells))
        rows = [["", *map(format_label, tests)]]
        for name, cells in models.items():
            texts = [format_cell(cells[test]) if test in cells else "" for test in tests]
            rows.append([name.removeprefix("format-"), *texts])
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_plot(results, path):
    import matplotlib.pyplot as pyplot

    kinds = {"p": ("prompts", "o"), "d": ("one stream", "s"), "s": ("several streams", "^")}
    rows = [(name.removeprefix("format-"), cells) for models in results.values() for name, cells in models.items()]
    names = list(dict.fromkeys(name for name, _ in rows))
    figure, axes = pyplot.subplots(figsize=(7, 1.2 + 0.2 * len(names)), layout="constrained")
    for kind, (legend, marker) in kinds.items():
        points = [
            (cell["puna"] / cell["peer"], names.index(name))
            for name, cells in rows
            for test, cell in cells.items()
            if test[0] == kind
        ]
        axes.scatter(*zip(*points, strict=True), label=legend, marker=marker, s=22)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel="puna's speed over the fastest peer's", ylim=(len(names), -1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)


def write_report(results, docs):
    page = docs / "performance.md"
    text = page.read_text()
    for suite, models in results.items():
        text = re.sub(f"(?s)(<!-- {suite} -->\n).*?(<!-- end -->)", rf"\g<1>{format_table(models)}\n\g<2>", text)
    page.write_text(text)
    write_plot(results, docs / "performance.png")
