# Written by tools/sync.py.
from composer_core.basics.module_surgery import *
