"""report.html: one offline page."""

from pathlib import Path

import plotly.graph_objects as go

from ablate.analysis.formatting import FLOPS_MEANING
from ablate.analysis.trials import front_frame, trials_frame
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder


def write_report(folder: RunFolder) -> Path:
    snapshot = folder.read()
    trials, front = trials_frame(snapshot), front_frame(snapshot)
    figure = go.Figure(layout={"xaxis": {"type": "log", "title": FLOPS_MEANING}, "yaxis": {"title": "Accuracy"}})
    figure.add_scatter(x=trials["flops"], y=trials["accuracy"], mode="markers", name="trials")
    figure.add_scatter(x=front["flops"], y=front["accuracy"], mode="lines", line_shape="hv", name="front")
    write_atomically(folder.report_file, figure.to_html())
    return folder.report_file
