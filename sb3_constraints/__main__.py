"""``python -m sb3_constraints``."""

from sb3_constraints.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
