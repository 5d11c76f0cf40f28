"""Registers a method as Paring's own folders do."""

from ideas import Shrinking, ShrinkOptions

import paring

paring.register(paring.Method("prune", "shrinking", ShrinkOptions, Shrinking, training="needed"))
