# Written by tools/sync.py.
from composer_core.engine.callback import *
