"""Run as a script: open one ONNX file, and print the memory and the time that it took. It imports no torch."""

import json
import re
import sys
import time
from pathlib import Path


def _kilobytes(field: str) -> int:
    """Return one figure of this process's memory, as Linux reports it."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text(encoding="ascii"))[0])


def _measure(runtime: str, path: str) -> dict[str, float]:
    """Return the time that opening the file takes, and how far the memory peaks above that of the bare runtime."""
    if runtime == "openvino":
        # Block the import of OpenVINO's model converter, which reports to Intel.
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        import openvino

        core = openvino.Core()
        core.get_versions("CPU")  # loads the CPU plugin now, so that it does not count towards the file's cost
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # fatal errors only
    before = _kilobytes("VmRSS")  # the resident memory now; "VmHWM" is its peak
    began = time.perf_counter()
    if runtime == "openvino":
        core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    else:
        onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return {"load_ms": 1000 * (time.perf_counter() - began), "load_bytes": 1024 * (_kilobytes("VmHWM") - before)}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
