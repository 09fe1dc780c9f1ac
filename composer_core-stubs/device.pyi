# Written by tools/sync.py.
from composer_core.basics.device import *
