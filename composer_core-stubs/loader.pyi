# Written by tools/sync.py.
from composer_core.data.loader import *
