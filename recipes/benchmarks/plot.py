"""The picture of accuracy against cost."""

from pathlib import Path

from matplotlib.figure import Figure


def accuracy_against_cost(points: list[tuple[str, float, float, int, bool]], path: Path) -> None:
    """Each point is a name, seconds a request, accuracy in percent, bytes stored, and whether it is this library's."""
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    for name, cost, accuracy, stored, ours in points:
        colour = "#0b62b5" if ours else "#666666"
        axes.scatter(cost * 1000, accuracy, color=colour, s=45, zorder=3)
        offset = {"rank-one": (-12, -28), "SISA,": (-40, 9)}.get(name.split()[0], (7, 1))
        label = f"{name}\n{stored / 1e6:.0f} MB stored"
        axes.annotate(label, (cost * 1000, accuracy), offset, textcoords="offset points", color=colour, fontsize=8)
    axes.set(xscale="log", xlabel="mean time of one request and a prediction (ms)", ylabel="test accuracy (%)")
    axes.set_title("Fashion-MNIST, ResNet-18 features: up and to the left is better", fontsize=10, loc="left")
    axes.margins(0.05, 0.15)
    axes.set_xlim(right=axes.get_xlim()[1] * 30)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
