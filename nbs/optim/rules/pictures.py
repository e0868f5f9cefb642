"""The picture that the notebooks in this folder share. It is not part of the package."""

from collections.abc import Sequence

import pandas as pd
import plotly.express as px
import torch
from plotly.graph_objects import Figure

import optexplore as ox
from optexplore.plots.style import PALETTE


def response(gradients: Sequence[float], *configs: ox.OptimizerConfig) -> pd.DataFrame:
    """How far each optimizer moves one weight at each step, when it is handed these gradients."""
    moves = {}
    for config in configs:
        weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
        opt, places = config.build([weight]), [0.0]
        for gradient in gradients:
            opt.backward_step(gradient * weight.sum())
            places.append(weight.item())
        moves[type(config).__name__] = -pd.Series(places).diff()[1:]
    return pd.DataFrame(moves)


def draw(table: pd.DataFrame, x: str = "step", y: str = "length of the step", **options) -> Figure:
    """A line for each column."""
    look = {"template": "plotly_white", "height": 280, "color_discrete_sequence": PALETTE}
    figure = px.line(table, labels={"index": x, "value": y, "variable": ""}, **look, **options)
    return figure.update_layout(margin={"t": 20, "b": 40})
