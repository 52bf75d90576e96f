"""A run's Plotly figures, for a notebook."""

import plotly.graph_objects as go

from ablate.report.figures.pareto import pareto_figure
from ablate.report.figures.scatter import scatter_of
from ablate.report.page.panels import findings
from ablate.store.folder import Snapshot


def figures(snapshot: Snapshot) -> dict[str, go.Figure]:
    """`pareto` (by FLOPs), `pareto_params`, `pareto_latency` (the search's, or the newest), and the report's others.

    Those are `importance`, `parallel` and `progress` for a search, and `scaling`, `forest`, `length`, `effects`
    and `interactions` for an ablation. A figure with nothing to show is left out.
    """
    costs = {"pareto": "flops", "pareto_params": "params"}
    if snapshot.latencies:
        costs["pareto_latency"] = "latency"
    scatters = {name: scatter_of({snapshot.manifest.name: snapshot}, cost) for name, cost in costs.items()}
    found = {name: pareto_figure(scatter) for name, scatter in scatters.items() if scatter.points}
    found |= {panel.id: panel.figure for panel in findings(snapshot) if panel.figure}
    return {name: go.Figure(figure) for name, figure in found.items()}
