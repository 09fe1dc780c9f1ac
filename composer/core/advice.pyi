# Written by tools/sync.py.
from composer_core.advice import *
