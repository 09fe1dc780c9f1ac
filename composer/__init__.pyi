# Written by tools/sync.py.
from typing import Any
from composer import algorithms as algorithms
from composer import callbacks as callbacks
from composer import core as core
from composer import datasets as datasets
from composer import devices as devices
from composer import functional as functional
from composer import loggers as loggers
from composer import loss as loss
from composer import metrics as metrics
from composer import models as models
from composer import optim as optim
from composer import profiler as profiler
from composer import testing as testing
from composer import trainer as trainer
from composer import utils as utils
from composer_core.algorithm import Algorithm as Algorithm
from composer_core.callback import Callback as Callback
from composer_core.data_spec import DataSpec as DataSpec
from composer_core.engine import Engine as Engine
from composer_core.evaluator import Evaluator as Evaluator
from composer_core.event import Event as Event
from composer_core.hookspecs import hookimpl as hookimpl
from composer_core.logger import Logger as Logger
from composer_core.model import ComposerModel as ComposerModel
from composer_core.state import State as State
from composer_core.time import Time as Time
from composer_core.time import Timestamp as Timestamp
from composer_core.time import TimeUnit as TimeUnit
from composer_core.trainer import Trainer as Trainer
from composer_recommend import find_learning_rate as find_learning_rate
from composer_finetune import finetune as finetune
from composer_finetune import load_run as load_run
from composer_recommend import recommend as recommend
def __getattr__(name: str) -> Any: ...
__version__: str
