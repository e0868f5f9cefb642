# The public names. Editors and type checkers read this file, and so does `__init__.py`.
from .analysis.coordinates import coordinate_check as coordinate_check
from .analysis.curvature import sharpness as sharpness, spectrum as spectrum
from .analysis.landscape import landscape as landscape, line as line
from .analysis.noise import noise_scale as noise_scale
from .analysis.range_test import lr_find as lr_find
from .analysis.scaling import scaling as scaling
from .configio.config_files import load_config as load_config, save_config as save_config
from .dashboards.app import app as app
from .dashboards.arena import Arena as Arena
from .dashboards.explorer import LandscapeExplorer as LandscapeExplorer
from .dashboards.live_training import LiveTraining as LiveTraining
from .dashboards.magic import load_ipython_extension as load_ipython_extension
from .dashboards.monitor import Monitor as Monitor, watch as watch
from .dashboards.playground import Playground as Playground
from .dashboards.scaling_arena import ScalingArena as ScalingArena
from .dashboards.schedule_designer import ScheduleDesigner as ScheduleDesigner
from .diagnosis.diagnose import diagnose as diagnose
from .errors import OptexploreError as OptexploreError
from .integrations.callbacks import (
    LightningRecorder as LightningRecorder,
    TrainerRecorder as TrainerRecorder,
)
from .integrations.fastai import for_fastai as for_fastai
from .integrations.record import record as record
from .optim.base import OptimizerConfig as OptimizerConfig
from .optim.config import Knob as Knob
from .optim.groups import Group as Group
from .optim.registry import (
    optimizer as optimizer,
    optimizers as optimizers,
    register_optimizer as register_optimizer,
    register_schedule as register_schedule,
    schedule as schedule,
    schedules as schedules,
)
from .optim.rules.adafactor import Adafactor as Adafactor
from .optim.rules.adam import Adam as Adam, AdamW as AdamW
from .optim.rules.adam_variants import (
    AdaBelief as AdaBelief,
    Adamax as Adamax,
    Adan as Adan,
    NAdam as NAdam,
    RAdam as RAdam,
)
from .optim.rules.adaptive import Adadelta as Adadelta, Adagrad as Adagrad, RMSprop as RMSprop
from .optim.rules.ademamix import AdEMAMix as AdEMAMix
from .optim.rules.layerwise import LAMB as LAMB, Novograd as Novograd
from .optim.rules.muon import Muon as Muon
from .optim.rules.prodigy import Prodigy as Prodigy
from .optim.rules.schedule_free import ScheduleFreeAdamW as ScheduleFreeAdamW
from .optim.rules.sgd import SGD as SGD
from .optim.rules.signs import Lion as Lion, Rprop as Rprop
from .optim.rules.soap import SOAP as SOAP
from .optim.schedules.base import Constant as Constant, Schedule as Schedule
from .optim.schedules.cycles import (
    Cyclic as Cyclic,
    OneCycle as OneCycle,
    Piecewise as Piecewise,
    Restarts as Restarts,
)
from .optim.schedules.decays import (
    Cosine as Cosine,
    Linear as Linear,
    Polynomial as Polynomial,
    WarmupStableDecay as WarmupStableDecay,
)
from .optim.schedules.endless import (
    Exponential as Exponential,
    InverseSqrt as InverseSqrt,
    MultiStep as MultiStep,
    Step as Step,
    TimeDecay as TimeDecay,
)
from .optim.schedules.plateau import Plateau as Plateau
from .optim.theory import Theory as Theory
from .optim.wrapper import Optimizer as Optimizer
from .plots.export import save_figure as save_figure
from .problems.builtin_surfaces import surface as surface, surfaces as surfaces
from .problems.builtin_tasks import task as task, tasks as tasks
from .problems.task import Task as Task
from .races.race import race as race, tune as tune
from .races.stability import stability_map as stability_map
from .recording.overlay import plot as plot
from .recording.recording import load_recording as load_recording
from .runs.diff import diff as diff
from .runs.run import Run as Run
from .sweeps.compare import compare as compare
from .sweeps.sweep import sweep as sweep

__version__: str
