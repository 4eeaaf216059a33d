"""What epconfig costs beside a plain InferenceSession, on MiniLM. Exits with 1 if a target is missed.

python benchmarks/creation.py [MODEL]
"""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

CONFIG = Path(__file__).parents[1] / "configs" / "demo.toml"
CREATIONS, PROCESSES, RUNS = 40, 9, 300
MOST_TIME_RATIO, MOST_EXTRA_MB = 1.1, 50


def plain(model):
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def ours(model):
    """From the file on disk each time, so reading and checking it count too."""
    import epconfig

    return epconfig.create_session(CONFIG, model, overrides={"providers": ["cpu"]})


WAYS = {"plain": plain, "ours": ours}


def seconds(call):
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    del result  # Freeing a session is not part of making it.
    return elapsed


def in_turns(measure, rounds):
    """Each way's results. The order flips every round, so that drift and warm caches favour neither."""
    results = {way: [] for way in WAYS}
    for number in range(rounds):
        for way in list(WAYS)[:: -1 if number % 2 else 1]:
            results[way].append(measure(way))
    return results


def compare(label, times):
    ratio = statistics.median(a / b for a, b in zip(times["ours"], times["plain"], strict=True))
    medians = ", ".join(f"{way} {statistics.median(values) * 1000:.1f} ms" for way, values in times.items())
    print(f"{label}: {ratio:.3f} times plain ({medians})")
    return ratio


def fresh_process(way, model):
    command = [sys.executable, __file__, "--child", way, model]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def child(way, model):
    elapsed = seconds(lambda: WAYS[way](model))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"seconds": elapsed, "megabytes": peak / 1e6}))


def main(model):
    # First, while this process is small: a child's peak counts its parent's memory at the fork.
    fresh = in_turns(lambda way: fresh_process(way, model), PROCESSES)

    import numpy as np
    import onnxruntime

    print(f"onnxruntime {onnxruntime.__version__}, CPU provider, {os.cpu_count()} cores, {platform.machine()}")
    for create in WAYS.values():
        create(model)
    ratio = compare("creation", in_turns(lambda way: seconds(lambda: WAYS[way](model)), CREATIONS))
    compare("imports and first creation", {way: [run["seconds"] for run in runs] for way, runs in fresh.items()})

    peaks = {way: statistics.median(run["megabytes"] for run in runs) for way, runs in fresh.items()}
    extra = peaks["ours"] - peaks["plain"]
    print(f"peak memory: {extra:+.1f} MB (plain {peaks['plain']:.0f} MB, ours {peaks['ours']:.0f} MB)")

    def time_runs(way):
        # One session at a time: an idle one's threads would spin on the same cores.
        session = WAYS[way](model)
        feeds = {tensor.name: np.ones((1, 16), np.int64) for tensor in session.get_inputs()}
        return statistics.median(seconds(lambda: session.run(None, feeds)) for _ in range(RUNS))

    compare("run()", in_turns(time_runs, PROCESSES))
    return ratio > MOST_TIME_RATIO or extra > MOST_EXTRA_MB


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    elif sys.argv[1:]:
        sys.exit(main(sys.argv[1]))
    else:
        from huggingface_hub import hf_hub_download

        sys.exit(main(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")))
