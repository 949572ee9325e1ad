"""The results as Markdown tables and as a plot."""

import statistics

from benchmarks.measure import VARIANTS
from sharding_rules.errors import format_bytes

COLUMNS = {
    "bytes": ("received", format_bytes),
    "flops": ("GFLOP", lambda flops: f"{flops / 1e9:.3g}"),
    "scratch": ("scratch", format_bytes),
    "peak": ("peak memory", format_bytes),
    "compile_seconds": ("compile, s", lambda seconds: f"{seconds:.2f}"),
    "seconds": ("run, ms", lambda seconds: f"{1000 * seconds:.2f}"),
    "estimate": ("estimate, ms", lambda seconds: f"{1000 * seconds:.4g}"),
    "ops": ("ops", str),
    "schedule_seconds": ("scheduling, s", lambda seconds: f"{seconds:.2f}"),
    "schedule_memory": ("its memory", format_bytes),
    "xla_seconds": ("XLA, s", lambda seconds: f"{seconds:.2f}"),
}

BASELINES = {
    "bound": ["bound"],
    "estimates": ["compiled"],
    "estimates_h100": ["compiled"],
    "models": ["auto"],
    "peaks_h100": ["compiled"],
    "real": ["expert", "auto"],
    "real_h100": ["expert", "auto"],
    "uneven": ["expert", "auto"],
}


def table(suite, results, machine):
    """A cell holds one figure for each variant, in the order of the heading."""
    variants = [v for v in VARIANTS if any(v in figures for figures in results.values())]
    keys = [key for key in COLUMNS if any(key in figures["plugin"] for figures in results.values())]
    lines = [
        f"## {suite}: {' / '.join(variants)}",
        "",
        f"With {machine}.",
        "",
        f"| | {' | '.join(COLUMNS[key][0] for key in keys)} |",
    ]
    lines.append("|---" * (len(keys) + 1) + "|")
    for name, figures in results.items():
        cells = (
            " / ".join(
                "refused" if "refused" in figures[v] else COLUMNS[key][1](figures[v][key])
                for v in variants
                if v in figures and (key in figures[v] or "refused" in figures[v])
            )
            for key in keys
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    for baseline in BASELINES.get(suite, ()):
        lines += [
            "",
            f"| plugin against {baseline} | geometric mean | median | least | most |",
            "|---" * 5 + "|",
        ]
        for key in (key for key in keys if key != "compile_seconds"):
            known = (f for f in results.values() if key in f[baseline])
            ratios = [max(f["plugin"][key], 1e-9) / max(f[baseline][key], 1e-9) for f in known]
            summary = (
                statistics.geometric_mean(ratios),
                statistics.median(ratios),
                min(ratios),
                max(ratios),
            )
            lines.append(f"| {COLUMNS[key][0]} | {' | '.join(f'{x:.2f}' for x in summary)} |")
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
