# Written by tools/sync.py.
from composer_core.stages import *
