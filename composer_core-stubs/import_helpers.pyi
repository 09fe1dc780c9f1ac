# Written by tools/sync.py.
from composer_core.basics.import_helpers import *
