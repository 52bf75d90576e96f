"""The server behind the live page. It only reads."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import flask
from plotly.offline import get_plotlyjs

from ablate.errors import InputError
from ablate.formatting import MISSING
from ablate.report.page.cards import cards
from ablate.report.page.document import as_json, live_html, report_html
from ablate.report.page.parts import Part, front_part, results_part, section, status_part
from ablate.report.page.progress import progress_of, tally
from ablate.report.server.runs import Runs


def _status(runs: Runs) -> Part:
    """The page asks for this again and again, and for the other parts only when a version here changes."""
    names = runs.names()
    if not (run := flask.request.args.get("run") or next(iter(names), None)):
        return {"runs": names, "error": f"There is no run in {runs.root} yet. It will show here when one starts."}
    try:
        reading = runs.look(run)
    except InputError as error:
        return {"runs": names, "run": run, "error": f"Cannot show {run}: {error}"}
    others, problems = {}, []
    for name in flask.request.args.getlist("with"):
        try:
            others[name] = runs.look(name)
        except InputError as error:
            problems.append(f"Cannot overlay {name}: {error}")
    readings = others | {run: reading}
    return status_part(reading) | {
        "runs": names,
        "run": run,
        "others": [name for name in others if name != run],
        "problem": " ".join(problems),
        "results": {name: str(each.results_version) for name, each in readings.items()},
        "versions": {name: str(each.version) for name, each in readings.items()},
    }


def _front(runs: Runs) -> Part:
    asked = flask.request.args
    reading = runs.look(asked["run"])
    snapshots = {asked["run"]: reading.snapshot}
    for name in asked.getlist("with"):
        with suppress(InputError):  # it has just gone, which the next status tells
            snapshots[name] = runs.look(name).snapshot
    return front_part(snapshots, asked.get("cost"), reading.alive)


def _card(runs: Runs) -> Part:
    reading, model = runs.look(flask.request.args["run"]), flask.request.args.get("model", -1, int)
    return {"card": cards(reading.snapshot, reading.alive, [model]).get(model)}


def _results(runs: Runs) -> Part:
    return results_part(runs.look(flask.request.args["run"]))


def _listing(runs: Runs) -> Part:
    rows = []
    for name in runs.names():
        try:
            reading = runs.look(name)
        except InputError as error:
            rows.append([name, MISSING, MISSING, "Unreadable", str(error)])
            continue
        manifest, progress = reading.snapshot.manifest, progress_of(reading)
        state = progress.state if progress else "Finished"
        rows.append([name, manifest.kind, manifest.data.source, state, tally(reading.snapshot, reading.alive)])
    return {"slots": {"listing": [section("runs", rows)] if rows else []}}


PARTS: dict[str, Callable[[Runs], Part]] = {
    "status": _status,
    "front": _front,
    "card": _card,
    "results": _results,
    "listing": _listing,
}


def create_app(runs: Runs) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    plotly = cache(get_plotlyjs)

    @app.get("/")
    def page() -> str:
        return live_html()

    @app.get("/plotly.js")
    def script() -> flask.Response:
        return flask.Response(plotly(), mimetype="text/javascript", headers={"Cache-Control": "max-age=3600"})

    @app.get(f"/parts/<any({', '.join(PARTS)}):name>")
    def part(name: str) -> flask.Response:
        try:
            content = PARTS[name](runs)
        except InputError as error:
            content = {"error": str(error)}
        return flask.Response(as_json(content), mimetype="application/json", headers={"Cache-Control": "no-store"})

    @app.get("/report")
    def report() -> str:
        try:
            return report_html(runs.look(flask.request.args.get("run", "")))
        except InputError as error:
            flask.abort(404, str(error))

    return app
