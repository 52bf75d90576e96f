"""The static report and the live dashboard: the only importer of Plotly and Dash."""
