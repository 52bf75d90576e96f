"""One page, saved as a report or served live, and figures for a paper: the only importer of Plotly and Matplotlib."""
