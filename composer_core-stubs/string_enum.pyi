# Written by tools/sync.py.
from composer_core.basics.string_enum import *
