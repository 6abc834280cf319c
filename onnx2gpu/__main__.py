"""`python -m onnx2gpu` is the `onnx2gpu` command."""

from onnx2gpu.cli import main

if __name__ == "__main__":
    main(prog_name="onnx2gpu")
