"""Write api.md from the signatures and docstrings of `ox`'s public names."""

import inspect
import re
from pathlib import Path

import optexplore as ox
from optexplore.recording.recording import Recording

PAGE = Path(__file__).resolve().with_name("api.md")

# Every public name is in one of these sections, unless it is a built-in optimizer or schedule.
SECTIONS = {
    "Dashboards": "app Playground LiveTraining watch Monitor load_ipython_extension "
    "LandscapeExplorer Arena ScalingArena "
    "ScheduleDesigner",
    "Surfaces and races": "surface surfaces race tune stability_map",
    "Tasks and runs": "Task task tasks Run diff plot save_figure",
    "Recording and diagnosis": "record load_recording diagnose LightningRecorder TrainerRecorder",
    "Probes and comparisons": "landscape line sharpness spectrum lr_find sweep compare",
    "Scaling up": "scaling coordinate_check noise_scale",
    "Configs": "OptimizerConfig Optimizer Group Schedule optimizer optimizers schedule schedules "
    "load_config save_config for_fastai register_optimizer register_schedule Knob Theory "
    "OptexploreError",
}

# The members to list under a name: the variable that the manual uses, its class, and their names.
MEMBERS = {
    "LiveTraining": ("live", ox.LiveTraining, "set rewind fork run"),
    "Run": (
        "run",
        ox.Run,
        "advance set fork cooldown extend evaluate plot batch inspect save load from_checkpoint "
        "export to_script",
    ),
    "load_recording": ("past", Recording, "replay layers events facts reason"),
    "OptimizerConfig": ("config", ox.OptimizerConfig, "build replace rates"),
    "Optimizer": ("opt", ox.Optimizer, "backward_step set get rates edits clip_grad_norm"),
}

# These are listed without a signature, since theirs would not show how they are used.
BARE = ("OptimizerConfig", "Optimizer", "Group", "Schedule", "Knob", "Theory", "OptexploreError")

OPENING = """\
# API reference

`python docs/build_api.py` writes this page from the docstrings. For the meaning of each argument, \
use `help(ox.Run)`, or `ox.Run?` in a notebook."""


def summary(thing):
    """The first paragraph of a docstring, on one line."""
    return " ".join(inspect.getdoc(thing).split("\n\n")[0].split())


def arguments(function):
    """A signature without its annotations."""
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def entry(name):
    """The list item for a public name, with its members beneath it."""
    thing = getattr(ox, name)
    lines = [f"- `ox.{name}{'' if name in BARE else arguments(thing)}`: {summary(thing)}"]
    variable, cls, members = MEMBERS.get(name, ("", None, ""))
    for member in members.split():
        found = getattr(cls, member)
        on_class = isinstance(inspect.getattr_static(cls, member), classmethod | staticmethod)
        owner = f"ox.{name}" if on_class else variable
        call = arguments(found) if callable(found) else ""
        lines.append(f"  - `{owner}.{member}{call}`: {summary(found)}")
    return "\n".join(lines)


def built_in(base):
    """The public subclasses of `base`, by name."""
    things = {name: getattr(ox, name) for name in sorted(ox.__all__, key=str.lower)}
    classes = {name: thing for name, thing in things.items() if inspect.isclass(thing)}
    return {name: cls for name, cls in classes.items() if issubclass(cls, base) and cls is not base}


def table(base):
    """The built-in subclasses of `base`, each with the options that not all of them have."""
    classes = built_in(base)
    options = {name: list(inspect.signature(cls).parameters) for name, cls in classes.items()}
    shared = [o for o in next(iter(options.values())) if all(o in own for own in options.values())]
    opening = f"Options are given by keyword. All also take `{', '.join(shared)}`."
    lines = [opening, "", "| Class | Summary |", "|---|---|"]
    for name, cls in classes.items():
        own = ", ".join(option for option in options[name] if option not in shared)
        text = re.sub(r"The same as `torch\.optim\.\w+`", "Matches torch", summary(cls))
        lines.append(f"| `ox.{name}({own})` | {text} |")
    return "\n".join(lines)


def page():
    """The whole of api.md."""
    parts = [OPENING]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", "\n".join(map(entry, names.split()))]
    parts += ["## Optimizers", table(ox.OptimizerConfig), "## Schedules", table(ox.Schedule)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
