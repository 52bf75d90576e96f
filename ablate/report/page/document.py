"""The page: saved as report.html, with all its parts and Plotly inside it, or empty, for a server to fill."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs
from pydantic_core import to_json

from ablate.analysis.costs import cost_named, costs
from ablate.memory import without_garbage_collection
from ablate.report.figures import style
from ablate.report.page.cards import cards
from ablate.report.page.parts import TEMPLATES, Part, front_part, results_part, status_part
from ablate.report.privacy import without_paths
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.watching import RunState, RunWatcher
from ablate.study.values import MULTIPLIERS, NUMBER

SETTINGS = {"config": style.CONFIG, "number": NUMBER, "multipliers": MULTIPLIERS}


def as_json(content: Any) -> str:
    """With `<` escaped, so that no name can end a script element."""
    return to_json(content, inf_nan_mode="null", fallback=lambda number: number.item()).decode().replace("<", "\\u003c")


def _without_html(part: Part) -> Part:
    slots = {name: [section | {"html": None} for section in slot] for name, slot in part["slots"].items()}
    return part | {"slots": slots}


def report_html(reading: RunState) -> str:
    """Its text and tables are in the HTML itself, so they show where scripts do not run, as in a mail's preview."""
    reading = replace(reading, snapshot=without_paths(reading.snapshot))
    snapshot = reading.snapshot
    status, results = status_part(reading, f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"), results_part(reading)
    fronts = {cost.key: front_part({"": snapshot}, cost.key, reading.alive) for cost in costs(snapshot)}
    default = cost_named(snapshot).key
    saved = {"status": _without_html(status), "results": _without_html(results), "fronts": fronts, "cost": default}
    return TEMPLATES.get_template("page.html").render(
        live=False,
        name=snapshot.manifest.name,
        slots=status["slots"] | results["slots"] | fronts[default]["slots"],
        data=as_json(SETTINGS | {"saved": saved | {"cards": cards(snapshot, reading.alive)}}),
        plotly=get_plotlyjs(),
    )


def live_html() -> str:
    return TEMPLATES.get_template("page.html").render(live=True, name="Runs", slots={}, data=as_json(SETTINGS))


@without_garbage_collection()  # which in a long study would go through all the records again and again
def write_report(folder: RunFolder, reading: RunState | None = None) -> Path:
    write_atomically(folder.report_file, report_html(reading or RunWatcher(folder).look()))
    return folder.report_file
