# Written by tools/sync.py.
from composer_core.checkpoint.export import *
