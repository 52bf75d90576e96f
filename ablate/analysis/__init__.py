"""From records to fronts, comparisons and tables. pandas and SciPy; no torch, Ray or Plotly."""
