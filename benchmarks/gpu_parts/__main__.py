"""Run one part: python -m gpu_parts MODULE:FUNCTION SETTINGS."""

import json
import pkgutil
import sys

from gpu_parts.check import Check

check = Check(**json.loads(sys.argv[2]))
pkgutil.resolve_name(sys.argv[1])(check)
