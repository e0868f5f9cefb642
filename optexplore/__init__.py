"""See what a PyTorch optimizer is doing, and steer it."""

# This is the one module that is written by hand. A name's module is imported when the name is first
# used, so `import optexplore` is instant and building an optimizer loads no plotting code.
import importlib
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "errors": "OptexploreError",
    "optim.base": "OptimizerConfig",
    "optim.groups": "Group",
    "optim.knobs": "Knob",
    "optim.wrapper": "Optimizer",
    "optim.registry": "optimizer optimizers register_optimizer schedule schedules register_schedule",
    "optim.rules.sgd": "SGD",
    "optim.rules.adaptive": "Adagrad RMSprop Adadelta",
    "optim.rules.adam": "Adam AdamW",
    "optim.rules.adam_variants": "Adamax NAdam RAdam AdaBelief Adan",
    "optim.rules.signs": "Rprop Lion",
    "optim.rules.layerwise": "Novograd LAMB",
    "optim.rules.adafactor": "Adafactor",
    "optim.rules.muon": "Muon",
    "optim.rules.schedule_free": "ScheduleFreeAdamW",
    "optim.schedules.base": "Schedule Constant",
    "optim.schedules.decays": "Cosine Linear Polynomial WarmupStableDecay",
    "optim.schedules.endless": "Exponential TimeDecay InverseSqrt Step MultiStep",
    "optim.schedules.cycles": "Cyclic OneCycle Restarts Piecewise",
    "optim.schedules.plateau": "Plateau",
    "problems.atlas": "surface surfaces",
    "problems.task": "Task",
    "problems.catalog": "task tasks",
    "engine.race": "race tune",
    "engine.stability": "stability_map",
    "engine.run": "Run",
    "engine.diff": "diff",
    "engine.sweep": "sweep",
    "analysis.compare": "compare",
    "analysis.landscape": "landscape",
    "analysis.line": "line",
    "analysis.curvature": "sharpness spectrum",
    "analysis.range_test": "lr_find",
    "integrations.config_files": "load_config save_config",
    "integrations.fastai": "for_fastai",
    "dashboards.app": "app",
    "dashboards.playground": "Playground",
    "dashboards.designer": "ScheduleDesigner",
    "dashboards.training": "LiveTraining",
    "dashboards.explorer": "LandscapeExplorer",
    "dashboards.arena": "Arena",
    "dashboards.watch": "watch",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'optexplore' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"optexplore.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
