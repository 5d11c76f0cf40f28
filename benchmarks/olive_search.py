"""Olive's search over its static quantization. search.py runs this in an environment that has olive-ai, not Paring.

Its arguments are the dense file, a folder with train.pt and val.pt, the tolerance as a share, and the seconds.
"""

import os
import shutil
import sys
from pathlib import Path

import torch


def main() -> None:
    os.environ["CI"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Olive's own switch lets a first report through
    from olive.data.registry import Registry
    from olive.workflows import run

    dense, work, tolerance, seconds = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])

    @Registry.register_dataset()
    def saved(split: str) -> list:
        return [({"input": x}, y) for x, y in zip(*torch.load(work / f"{split}.pt"), strict=True)]

    @Registry.register_post_process()
    def top_class(logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(1)

    data = [
        {
            "name": split,
            "load_dataset_config": {"type": "saved", "split": split},
            "post_process_data_config": {"type": "top_class"},
        }
        for split in ("train", "val")
    ]
    classes = {"task": "multiclass", "num_classes": int(torch.load(work / "val.pt")[1].max()) + 1}
    goal = {"type": "max-degradation", "value": tolerance}
    measures = {
        "latency": {"name": "avg", "priority": 1},
        "accuracy": {"name": "accuracy_score", "priority": 2, "goal": goal, "metric_config": classes},
    }
    metrics = [{"name": kind, "type": kind, "data_config": "val", "sub_types": [one]} for kind, one in measures.items()]
    found = run(
        {
            "input_model": {"type": "ONNXModel", "model_path": dense},
            "data_configs": data,
            "evaluator": {"type": "OnnxEvaluator", "metrics": metrics},
            "passes": {"int8": {"type": "OnnxStaticQuantization", "data_config": "train"}},
            "search_strategy": {"execution_order": "joint", "sampler": "tpe", "max_time": seconds, "max_iter": 100},
            "cache_dir": str(work / "cache"),
            "output_dir": str(work / "output"),
        }
    )
    shutil.copy(found.get_best_candidate().model_path, work / "best.onnx")


if __name__ == "__main__":
    main()
