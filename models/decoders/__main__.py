"""python -m models.decoders OUT.onnx [SIZE [WEIGHTS [SPELLING]]]"""

import sys
from pathlib import Path

from models.decoders import write

write(Path(sys.argv[1]), *sys.argv[2:])
