"""What a child process finds as `onnxruntime` once its parent has called `ort.install`."""

import sys

from onnx2gpu import ort

del sys.modules[__name__]
ort.install()
