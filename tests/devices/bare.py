"""Importing this makes the Jupyter, plotting and browser packages unavailable."""

import sys

ABSENT = "IPython ipykernel ipywidgets anywidget traitlets plotly bs4 playwright hypothesis nbdev"
sys.modules.update(dict.fromkeys(ABSENT.split()))
