# Written by tools/sync.py.
from composer_core.basics.iter_helpers import *
