# Written by tools/sync.py.
from composer_core.engine.advice import *
