# Written by tools/sync.py.
from composer_core.basics.reproducibility import *
