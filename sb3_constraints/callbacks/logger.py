"""Logging under the user's cost keys."""

import zlib

from stable_baselines3.common.logger import Logger

_LONGEST_CONSOLE_KEY = 18  # SB3's console cuts names short, and raises an error if two then look alike


def record_for_key(logger: Logger, template: str, key: str, value: float | str) -> None:
    """Log under ``template.format(key)``. The console alone gets a long key abbreviated."""
    if len(key) <= _LONGEST_CONSOLE_KEY:
        logger.record(template.format(key), value)
        return
    short = f"{key[:6]}~{zlib.crc32(key.encode()) % 2**16:04x}~{key[-6:]}"
    logger.record(template.format(key), value, exclude=("stdout", "log"))
    logger.record(template.format(short), value, exclude=("tensorboard", "json", "csv"))
