"""Applies the option `log_level`."""

import dataclasses
import logging

from relight.core.options import EngineOptions


def apply_log_level(options: EngineOptions) -> EngineOptions:
    """Set the level of Relight's loggers. Return the options, with no line of statistics if the level hides it."""
    if options.log_level is None:
        return options
    logger = logging.getLogger("relight")
    logger.setLevel(options.log_level)
    if logger.level > logging.INFO:
        return dataclasses.replace(options, disable_log_stats=True)
    if not logger.hasHandlers():  # A program that has not set up logging shows only warnings.
        logger.addHandler(logging.StreamHandler())
    return options
