# Written by tools/sync.py.
from composer_core.basics.data_spec import *
