from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

CAPACITY: int
MAX_LANE: int
WARM_UP_SITE: int
API_ADDRESS: int

def write(stamps: Sequence[int], lane: int) -> None: ...
def read(start: int) -> tuple[NDArray[np.void], int, int]: ...
def position() -> int: ...
