"""The report as one HTML page that needs no script, no network and no other file."""

from importlib.resources import files
from typing import Any

from torch_unlearn.audit import charts
from torch_unlearn.audit.conclusion import ALERT, CLEAR, NOTE, UNKNOWN, Report
from torch_unlearn.audit.curves import HELD_OUT, KINDS
from torch_unlearn.audit.markup import Html, join, table, tag
from torch_unlearn.audit.statistics import RATES, Estimate, needed

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_LEVELS = {CLEAR: "Clear", NOTE: "Note", ALERT: "Alert", UNKNOWN: "Unknown"}
_ATTACKS = (
    ("core", "certain", "Core, kept", join("certainly trained on", tag("small", "against held-out core"))),
    ("core", "before", "", "before the erasures"),
    ("core", "after", "", "after the erasures"),
    ("erased", "before", "Core, erased", join("before erasure", tag("small", "or if retraining is skipped"))),
    ("erased", "after", "", "after erasure"),
    ("erased", "reselected", "", "after reselecting"),
    ("never_used", "before", "Never used", "before erasure"),
    ("never_used", "after", "", "after erasure"),
)
_TRACES = {
    "never_used": "A never-used example",
    "core": "A core example",
    "core_reselected": "A core example, then reselected",
}
_LIMITS = (
    "Verification and the comparison with a fresh selection concern this checkpoint. The attack and the curves "
    "concern its training procedure: they simulate erasures on surviving examples, and read none that was erased.",
    "An attack that fails proves nothing about a stronger one. Someone who holds the model from both before and "
    "after an erasure can compare the two.",
    "Erasure covers what the library stores. The source records, backups, validation data and any data that the "
    "encoder or the initial weights were trained on are outside it.",
)
_CLASSES_SHOWN, _CLASSES_LISTED = 12, 500


def render(report: Report) -> str:
    style = Html(files("torch_unlearn.audit").joinpath("page.css").read_text(encoding="utf-8"))
    title = tag("title", f"Unlearning audit of {report['run']['checkpoint']}")
    sections = [section(report) for section in (_conclusion, _membership, _trace, _accuracy, _classes, _limits)]
    head, body = tag("head", Html(_HEAD), title, tag("style", style)), tag("body", tag("main", *sections))
    return f'<!doctype html>\n<html lang="en">{head}{body}</html>\n'


def _section(title: str, *children: str) -> Html:
    return tag("section", tag("h2", title), *children)


def _conclusion(report: Report) -> Html:
    run, conclusion = report["run"], report["conclusion"]
    findings = [
        tag("li", tag("span", _LEVELS[level], kind=level), tag("p", tag("strong", title), " ", text))
        for level, title, text in (
            (found["level"], found["title"], found["text"]) for found in conclusion["findings"].values()
        )
    ]
    about = (
        f"The model is trained on a core of {run['core']:,} of the {run['surviving']:,} surviving examples, and the "
        "rest are not used. When a core example is erased, the model is trained again without it. The attack tries "
        "to tell whether an example was in the data: its AUC is 0.5 if it only guesses, and 1 if it is always right."
    )
    return tag(
        "header",
        tag("p", "Unlearning audit of ", tag("bdi", run["checkpoint"]), ", ", tag("bdi", run["dataset"]), kind="faint"),
        tag("h1", conclusion["headline"]),
        tag("p", about),
        tag("ul", *findings, kind="findings"),
    )


def _estimate(estimate: Estimate | None, form: str) -> Html:
    if estimate is None:
        return tag("small", "too few examples")
    return join(format(estimate["value"], form), tag("small", f"{estimate['low']:{form}} to {estimate['high']:{form}}"))


def _membership(report: Report) -> Html:
    membership, settings, rows = report["membership"], report["settings"], []
    for group, stage, who, when in _ATTACKS:
        result = membership[group][stage]
        verdict = {True: tag("strong", "yes"), False: "no", None: "–"}[result["above_chance"]]
        rows.append(
            [
                tag("strong", who),
                when,
                verdict,
                Html(charts.auc_bar(result["auc"]) if result["auc"] else ""),
                _estimate(result["auc"], ".3f"),
                *(_estimate(result[name], ".2%") for name in RATES),
                join(f"{result['members']:,}", tag("small", f"{result['non_members']:,}")),
            ]
        )
    rates = [f"Found at {100 * rate:g}% false alarms" for rate in RATES.values()]
    header = ["Examples", "When", "Beats guessing", "", "AUC", *rates, join("Members", tag("small", "non-members"))]
    intro = (
        "A coin decides whether each example is in a simulated dataset, from which a core is selected and a model "
        "trained. The attacker sees the model's scores, compares them with those of "
        f"{settings['references']} reference models, and guesses the coin. Members and non-members come from the "
        "same group, so they are equally hard. AUC is how often a member is ranked above a non-member, and the "
        "upright mark is guessing."
    )
    fewest = " and ".join(f"{needed(rate):,}" for rate in RATES.values())
    notes = (
        f"Ranges are 95% intervals over {settings['rounds']} round(s), so about one row in 40 beats guessing by luck. "
        f"The two true-positive rates need {fewest} non-members."
    )
    if (selected := membership["erased"]["selected"]) is not None and selected < 1:
        notes += (
            f" The simulated runs selected {selected:.0%} of the erased members again, and the others count as "
            "members too. Only the first row skips selection, so that every member is trained on."
        )
    title = "Can an attacker tell who was in the data?"
    return _section(title, tag("p", intro), table(header, rows, "attack"), tag("p", notes, kind="faint"))


def _trace(report: Report) -> Html:
    rows = [
        [_TRACES[case], f"{found['detected']} of {found['trials']} trials", f"{found['only_stored']:,.1f}"]
        for case, found in report["trace"]["simulated"].items()
        if found["trials"]
    ]
    intro = (
        "This attacker holds the stored core and all surviving data, runs the selection again, and compares the two "
        "cores. Each trial erases one example."
    )
    header = ["What was erased", "The attacker could tell", "Stored examples that the rerun drops, on average"]
    return _section("Does selection leave a trace?", tag("p", intro), table(header, rows))


def _accuracy(report: Report) -> Html:
    accuracy = report["accuracy"]
    overall = {
        kind: {name: [point["overall"] for point in accuracy[kind][name]] for name in ("uniform", "core")}
        for kind in KINDS
    }
    values = [value for lines in overall.values() for line in lines.values() for value in line]
    occurring = sum(entry["surviving"] > 0 for entry in report["classes"])
    captions = {
        "random": "Random deletions",
        "skewed": f"Skewed deletions, from {len(accuracy['skewed_classes']):,} of {occurring:,} classes",
    }
    figures = [
        tag(
            "figure",
            tag("figcaption", captions[kind]),
            Html(charts.accuracy_chart(accuracy["deletions"], overall[kind], min(values), max(values))),
        )
        for kind in KINDS
    ]
    first = accuracy["random"]["core"][0]
    intro = f"Accuracy on the {accuracy['tested_on']} ({first['tested']:,} examples), without reselecting."
    if accuracy["tested_on"] == HELD_OUT:
        intro += " The run has no separate test or validation set, so a core was selected anew from the other part."
    if not report["run"]["probe"]:
        intro += f" Each point is a real retraining, so a curve has only {len(accuracy['deletions'])} points."
    key = tag("p", tag("span", "core", kind="key core"), tag("span", "uniform sample", kind="key uniform"))
    return _section("What do deletions cost?", tag("p", intro), key, tag("div", *figures, kind="pair"))


def _class_row(entry: dict[str, Any], accuracy: Report, core: int) -> list[str]:
    number, cells = entry["number"], list[str]()
    for kind in KINDS:
        lines = {name: [point["per_class"][number] for point in accuracy[kind][name]] for name in ("uniform", "core")}
        if lines["core"][0] is None:
            cells.append(tag("small", "not tested"))
        else:
            ends = [f"{line[0]:.0%} → {line[-1]:.0%}" for line in (lines["core"], lines["uniform"])]
            chart = Html(charts.sparkline(accuracy["deletions"], lines))
            cells.append(tag("div", tag("div", ends[0], tag("small", ends[1])), chart, kind="spark"))
    name = tag("bdi", f"class {number}" if entry["name"] is None else entry["name"])
    return [
        join(name, tag("small", "hit by the skewed deletions" if number in accuracy["skewed_classes"] else "")),
        f"{entry['surviving']:,}",
        f"{entry['core']:,}",
        f"{entry['core'] / core:.1%}" if core else "–",
        *cells,
    ]


def _classes(report: Report) -> Html:
    accuracy, classes = report["accuracy"], report["classes"]
    intro = "The core's make-up, and each class's accuracy from the first point of the curves above to the last."
    if len(classes) > _CLASSES_SHOWN:
        first, last = (accuracy["skewed"]["core"][place]["per_class"] for place in (0, -1))
        classes = sorted(classes, key=lambda entry: (last[entry["number"]] or 0) - (first[entry["number"]] or 0))
        intro += f" Of the {len(classes):,} classes, those that lose most to skewed deletions come first."
    curves = [join(f"{kind.capitalize()} deletions", tag("small", "uniform sample below")) for kind in KINDS]
    header = ["Class", "Surviving", "In the core", "Share of the core", *curves]
    rows = [_class_row(entry, accuracy, report["run"]["core"]) for entry in classes[:_CLASSES_LISTED]]
    parts = [tag("p", intro), table(header, rows[:_CLASSES_SHOWN], "classes")]
    if rest := rows[_CLASSES_SHOWN:]:
        summary = f"{len(rest):,} more" + (" (the JSON file has all)" if len(classes) > len(rows) else "")
        parts.append(tag("details", tag("summary", summary), table(header, rest, "classes")))
    return _section("Which classes bear the cost?", *parts)


def _limits(report: Report) -> Html:
    run = report["run"]
    settings = ", ".join(f"{name}={value}" for name, value in run["sampler"].items() if name != "name")
    about = (
        f"{run['model']} with {run['sampler']['name']}({settings}). The ledger has {run['ledger_entries']:,} "
        f"request(s). Audit seed {report['settings']['seed']}. SHA-256 of the tensors: {run['weights_sha256']}."
    )
    limits = tag("ul", *(tag("li", text) for text in _LIMITS))
    return _section("What this audit does not show", limits, tag("p", about, kind="faint"))
