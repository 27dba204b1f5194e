"""The shield's benchmarks. Run them with ``python -m benchmarks.shield``."""
