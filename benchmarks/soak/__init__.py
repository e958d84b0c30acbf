"""Bad days: real agents under random kills, freezes, partitions, a filling disk and a flapping OTLP endpoint."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))
