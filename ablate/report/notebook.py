"""A run's Plotly figures, for a notebook."""

import plotly.graph_objects as go

from ablate.analysis.costs import costs
from ablate.report.figures.pareto import pareto_figure
from ablate.report.figures.scatter import scatter_of
from ablate.report.page.panels import findings
from ablate.store.folder import Snapshot


def figures(snapshot: Snapshot) -> dict[str, go.Figure]:
    """`pareto` (by FLOPs), `pareto_params`, `pareto_latency` (the newest measurement), and the report's others.

    Those are `importance`, `parallel` and `progress` for a search, and `scaling`, `forest`, `length`, `effects`
    and `interactions` for an ablation. A figure with nothing to show is left out.
    """
    names, runs = ("pareto", "pareto_params", "pareto_latency"), {snapshot.manifest.name: snapshot}
    found = {n: pareto_figure(scatter_of(runs, c.key)) for n, c in zip(names, costs(snapshot), strict=False)}
    found |= {panel.id: panel.figure for panel in findings(snapshot) if panel.figure}
    return {name: go.Figure(figure) for name, figure in found.items()}
