"""From records to fronts and comparisons. pandas and SciPy; no torch, Ray or Plotly."""
