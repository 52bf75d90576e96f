"""A run's Plotly figures, for a notebook."""

import plotly.graph_objects as go

from ablate.analysis.costs import costs
from ablate.report.panels import findings
from ablate.report.pareto import pareto_figure
from ablate.store.folder import Snapshot


def figures(snapshot: Snapshot) -> dict[str, go.Figure]:
    """`pareto` (by FLOPs), `pareto_params`, `pareto_latency` (the newest measurement), and the report's others.

    Those are `importance`, `parallel` and `progress` for a search, and `forest`, `length`, `effects` and
    `interactions` for an ablation. A figure with nothing to show is left out.
    """
    names = ("pareto", "pareto_params", "pareto_latency")
    fronts = {name: pareto_figure(snapshot, cost) for name, cost in zip(names, costs(snapshot), strict=False)}
    return fronts | {panel.id: panel.figure for panel in findings(snapshot) if panel.figure}
