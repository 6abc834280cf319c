"""The process that `benchmarks.decoders` times. It prints the clock when it has its first token.

python -m benchmarks.first_token MODEL.onnx
"""

import sys
import time

import numpy as np

import onnx2gpu
from models.generation import Decoder

if __name__ == "__main__":
    decoder = Decoder(onnx2gpu.Session(sys.argv[1]))
    decoder.step(np.arange(1, 6)[None], decoder.empty_cache(capacity=256), 0)
    print(time.time())
