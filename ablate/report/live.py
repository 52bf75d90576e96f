"""The dashboard's Dash app: the report's figures, drawn again as records arrive."""

from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import dash
import flask
from dash import Input, Output, State, dcc, html, no_update

from ablate.analysis.costs import FLOPS, costs
from ablate.analysis.formatting import MISSING
from ablate.analysis.front import choices
from ablate.analysis.results import results_of
from ablate.analysis.tables import Table, damage_note
from ablate.errors import InputError
from ablate.report import panels, style
from ablate.report.details import curve_figure, describe
from ablate.report.page import front_notes, report_html
from ablate.report.pareto import overlay_figure, pareto_figure
from ablate.report.runs import Runs
from ablate.store.folder import Snapshot

POLL_MS = 2000


def _graph(name: str, figure: Any) -> dcc.Graph:
    return dcc.Graph(id=f"{name}-figure", figure=figure, config=style.CONFIG, style={"height": figure.layout.height})


def _table(table: Table) -> html.Div:
    def cells(tag: Any, row: list[str]) -> html.Tr:
        return html.Tr([tag(cell, className="number" if at in table.numeric else "") for at, cell in enumerate(row)])

    grid = html.Table([html.Thead(cells(html.Th, table.columns)), html.Tbody([cells(html.Td, r) for r in table.rows])])
    return html.Div([html.Div(grid, className="scroll"), *(html.P(note, className="note") for note in table.notes)])


def _panel(panel: panels.Panel, run: str) -> html.Section:
    parts: list[Any] = [html.H2(panel.title), html.P(panel.text)]
    if panel.figure:
        parts.append(html.Div(_graph(panel.id, panel.figure.update_layout(uirevision=run)), className="figure"))
    if panel.table:
        parts.append(_table(panel.table))
    return html.Section(parts, id=panel.id)


def _links(name: str, snapshot: Snapshot) -> list[html.A]:
    links = [html.A("Full report", href=f"report?{urlencode({'run': name})}", target="_blank")]
    launches = snapshot.manifest.launches
    if launches and (address := launches[-1].ray_dashboard):
        url = address if address.startswith(("http://", "https://")) else f"http://{address}"
        links.append(html.A("Ray dashboard (while the study runs)", href=url, target="_blank", rel="noreferrer"))
    return links


def _model(snapshot: Snapshot, wanted: int | None) -> list[Any]:
    """The clicked model, or else the best."""
    models = results_of(snapshot)
    chosen = [model for model in models if model.id == wanted] or [model for _, model in choices(FLOPS, models)]
    if not chosen:
        return []
    (shown,) = describe(snapshot, chosen[-1:]).values()
    about = [
        html.Dl([tag for name, value in shown["facts"] for tag in (html.Dt(name), html.Dd(value))]),
        *([_table(Table("Stages", shown["stages"][0], shown["stages"][1:]))] if shown["stages"] else []),
        _graph("curve", curve_figure(snapshot, shown["curves"]).update_layout(uirevision=shown["name"])),
    ]
    paste = [html.H3("To paste into a study file"), html.Pre(shown["yaml"], id="model-yaml", className="paste")]
    columns = html.Div([html.Div(about), html.Div(paste)], className="columns")
    parts = [html.H2(shown["name"], id="model-name"), columns]
    if classes := shown["classes"]:
        parts += [
            html.H3("Recall and confusion"),
            _table(Table("", classes["columns"], classes["rows"], [classes["note"]])),
        ]
    return [html.Section(parts, className="card")]


def _listing(runs: Runs) -> tuple[dict[str, str], Table]:
    """The version of each run that can be read, and a table of all of them."""
    versions, rows = {}, []
    for name, folder in runs.folders().items():
        try:
            version, snapshot = runs.read(name, folder)
        except InputError as error:
            rows.append([name, MISSING, MISSING, str(error)])
            continue
        versions[name] = str(version)
        rows.append([name, snapshot.manifest.kind, snapshot.manifest.data.source, panels.tally(snapshot)])
    return versions, Table("Runs", ["Run", "Kind", "Data", "Trials"], rows)


def _layout() -> html.Main:
    def picker(label: str, **settings: Any) -> html.Div:
        return html.Div([html.Label(label, htmlFor=settings["id"]), dcc.Dropdown(**settings)])

    pickers = [
        picker("Run", id="run", clearable=False),
        picker("Cost", id="axis", clearable=False, searchable=False, options=[FLOPS.name], value=FLOPS.name),
        picker("Overlay the fronts of", id="others", multi=True, placeholder="other runs"),
    ]
    return html.Main(
        [
            html.H1("ablate"),
            html.Div(pickers, className="pickers"),
            html.P(id="summary", className="summary"),
            html.P(id="links", className="links"),
            html.P(id="problem", className="warning"),
            dcc.Graph(id="pareto-figure", config=style.CONFIG, style={"height": 480}),
            html.P(id="axis-notes", className="note"),
            html.Div(id="model"),
            html.Div(id="findings"),
            html.Section([html.H2("Runs"), html.Div(id="runs")]),
            dcc.Interval(id="poll", interval=POLL_MS),
            dcc.Store(id="listed"),
            dcc.Store(id="versions"),
            dcc.Store(id="clicked"),
        ]
    )


def _follow(app: dash.Dash, runs: Runs) -> None:
    """Poll the folder, and pass on a change only if there is one, so that an idle page draws nothing."""

    @app.callback(
        [Output("listed", "data"), Output("runs", "children"), Output("run", "options"), Output("others", "options")],
        [Output("run", "value")],
        Input("poll", "n_intervals"),
        [State("listed", "data"), State("run", "value")],
    )
    def list_runs(_: int, before: dict[str, Any] | None, run: str | None) -> tuple[Any, ...]:
        versions, table = _listing(runs)
        if (listed := {"versions": versions, "rows": table.rows}) == before:
            raise dash.exceptions.PreventUpdate
        names = list(versions)
        return listed, _table(table), names, names, no_update if run in names else next(iter(names), None)

    @app.callback(
        Output("versions", "data"),
        [Input("listed", "data"), Input("run", "value"), Input("others", "value")],
        State("versions", "data"),
    )
    def watch(listed: dict[str, Any] | None, run: str | None, others: list[str] | None, before: Any) -> Any:
        known = listed["versions"] if listed else {}
        shown = [[name, known[name]] for name in dict.fromkeys([run, *(others or [])]) if name in known]
        return no_update if shown == before else shown


def _draw(app: dash.Dash, runs: Runs) -> None:
    @app.callback(
        [Output("pareto-figure", "figure"), Output("axis-notes", "children"), Output("problem", "children")],
        [Output("axis", "options"), Output("axis", "value")],
        [Input("versions", "data"), Input("axis", "value")],
    )
    def draw_front(shown: list[list[str]] | None, axis: str) -> tuple[Any, ...]:
        if not shown:
            blank = style.figure([], 480, xaxis={"visible": False}, yaxis={"visible": False})
            return blank, "", f"There is no run to show in {runs.root.path} yet.", no_update, no_update
        snapshots = {name: runs.snapshot(name) for name, _ in shown}
        snapshot = snapshots[shown[0][0]]
        axes = {cost.name: cost for cost in costs(snapshot)}
        cost = axes.get(axis, FLOPS)
        problems = [damage_note(snapshot)] if snapshot.damaged else []
        figure, notes = None, cost.meaning
        if len(snapshots) > 1:
            try:
                figure = overlay_figure(snapshots, cost.name)
            except InputError as error:
                problems.append(str(error))
        if figure is None:
            figure = pareto_figure(snapshot, cost)
            notes = f"Click a point to see its model. {front_notes(cost, results_of(snapshot))}"
        # Plotly keeps the user's zoom for as long as the revision stays the same.
        figure.update_layout(uirevision=repr((list(snapshots), cost.name)), height=480)
        return figure, notes, " ".join(problems) or None, list(axes), no_update if cost.name == axis else cost.name

    @app.callback(
        [Output("summary", "children"), Output("links", "children"), Output("findings", "children")],
        Input("versions", "data"),
    )
    def draw_findings(shown: list[list[str]] | None) -> tuple[Any, ...]:
        if not shown:
            return "", [], []
        name = shown[0][0]
        snapshot = runs.snapshot(name)
        below = [_panel(panel, name) for panel in (*panels.findings(snapshot), *panels.failures(snapshot))]
        return f"{snapshot.manifest.name} · {panels.summary(snapshot)}", _links(name, snapshot), below

    @app.callback(Output("clicked", "data"), Input("pareto-figure", "clickData"), State("run", "value"))
    def remember_click(click: dict[str, Any] | None, run: str) -> Any:
        return {"run": run, "id": click["points"][0].get("customdata")} if click else no_update

    @app.callback(Output("model", "children"), [Input("versions", "data"), Input("clicked", "data")])
    def draw_model(shown: list[list[str]] | None, clicked: dict[str, Any] | None) -> list[Any]:
        if not shown:
            return []
        name = shown[0][0]
        return _model(runs.snapshot(name), clicked["id"] if clicked and clicked["run"] == name else None)


def create_app(runs: Runs) -> dash.Dash:
    app = dash.Dash(__name__, assets_folder=str(Path(__file__).parent / "assets"), title="ablate", update_title="")
    app.layout = _layout()
    _follow(app, runs)
    _draw(app, runs)

    @app.server.route("/report")
    def report() -> str:
        try:
            return report_html(runs.snapshot(flask.request.args.get("run", "")))
        except InputError as error:
            flask.abort(404, str(error))

    return app
