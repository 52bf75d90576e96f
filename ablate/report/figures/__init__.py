"""Plots: Plotly's for the page, and Matplotlib's for a paper."""
