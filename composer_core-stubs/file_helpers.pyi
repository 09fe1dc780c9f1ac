# Written by tools/sync.py.
from composer_core.basics.file_helpers import *
