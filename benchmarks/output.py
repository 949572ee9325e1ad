"""The results as Markdown tables and as a plot."""

import statistics

from benchmarks.measure import VARIANTS
from sharding_rules.errors import format_bytes

COLUMNS = {
    "bytes": ("received", format_bytes),
    "scratch": ("scratch", format_bytes),
    "compile_seconds": ("compile, s", lambda seconds: f"{seconds:.2f}"),
    "seconds": ("run, ms", lambda seconds: f"{1000 * seconds:.2f}"),
}


def table(suite, results):
    """A cell holds one figure for each variant, in the order of the heading."""
    variants = [v for v in VARIANTS if any(v in figures for figures in results.values())]
    keys = [key for key in COLUMNS if any(key in figures["plugin"] for figures in results.values())]
    lines = [
        f"## {suite}: {' / '.join(variants)}",
        "",
        f"| | {' | '.join(COLUMNS[key][0] for key in keys)} |",
    ]
    lines.append("|---" * (len(keys) + 1) + "|")
    for name, figures in results.items():
        cells = (
            " / ".join(
                "refused" if "refused" in figures[v] else COLUMNS[key][1](figures[v][key])
                for v in variants
                if v in figures
            )
            for key in keys
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    if suite == "models":
        for key in ("bytes", "flops", "scratch", "seconds"):
            ratios = [
                max(f["plugin"][key], 1e-9) / max(f["auto"][key], 1e-9)
                for f in results.values()
                if key in f["auto"]
            ]
            lines += [
                "",
                f"Against Auto, {key}: geometric mean "
                f"{statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}.",
            ]
    return "\n".join(lines)


def plot(results, path):
    import matplotlib.pyplot as plt  # slow to import, and only this needs it

    names = [name for name, figures in results.items() if "by hand" in figures]
    figure, panels = plt.subplots(1, 2, figsize=(10, 4.6), sharey=True, layout="constrained")
    styles = {
        "auto": ("Auto axes", "s", "#d2600f"),
        "stock": ("stock Explicit (absent where it refuses)", "x", "#555555"),
        "by hand": ("hand-written shard_map", "o", "#9fd39f"),
        "plugin": ("sharding_rules", ".", "#1f4e9c"),
    }
    titles = {
        "bytes": ("KiB received per device", 1 / 1024),
        "seconds": ("ms on 8 CPU devices", 1000),
    }
    for panel, (key, (title, unit)) in zip(panels, titles.items(), strict=True):
        for variant, (label, marker, colour) in styles.items():
            values = [results[name][variant].get(key, float("nan")) * unit for name in names]
            panel.plot(values, names, marker, color=colour, markersize=11, label=label)
        panel.set_xscale("symlog", linthresh=1) if key == "bytes" else panel.set_xscale("log")
        panel.set_xlabel(title)
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=110)
