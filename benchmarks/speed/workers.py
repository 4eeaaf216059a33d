"""The throughput of two processes at once, beside that of onnxruntime's defaults."""

import json
import os
import subprocess
import sys
import time

AUTO, TUNED, OLIVE = '"auto" threads', "epconfig tune", "Olive's session tuning"
COUNT, ROUNDS, SECONDS = 2, 7, 3
DEFAULTS = 'providers = ["cpu"]\n'
LEVELS = {0: "disabled", 1: "basic", 2: "extended", 99: "all"}


def epconfig(*arguments, count=COUNT):
    command = [sys.executable, "-m", "epconfig", *map(str, arguments), "--concurrency", str(count), "--format", "json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def with_olive(python, model, folder):
    """By default its pass searches nothing, so it is given the values that tune tries, where it has the setting."""
    values = {"intra_thread_num_list": [1, 2], "execution_mode_list": [0, 1], "opt_level_list": [1, 2, 99]}
    choice = {"olive_parameter_type": "SearchParameter", "type": "Categorical"}
    space = {name: choice | {"support": support} for name, support in values.items()}
    metric = {
        "name": "latency",
        "type": "latency",
        "sub_types": [{"name": "avg", "priority": 1}],
        "data_config": "data",
    }
    data = {"input_names": ["input_ids", "attention_mask", "token_type_ids"], "input_shapes": [[1, 32]] * 3}
    data |= {"type": "dummy_dataset", "input_types": ["int64"] * 3}
    workflow = {
        "input_model": {"type": "ONNXModel", "model_path": model},
        "data_configs": [{"name": "data", "type": "DummyDataContainer", "load_dataset_config": data}],
        "passes": {"tuning": {"type": "OrtSessionParamsTuning", "data_config": "data", **space}},
        "evaluator": {"type": "OnnxEvaluator", "metrics": [metric]},
        "search_strategy": {"execution_order": "joint", "sampler": "sequential"},
        "output_dir": "olive",
    }
    (folder / "olive.json").write_text(json.dumps(workflow))
    command = [os.path.abspath(python), "-m", "olive", "run", "--config", "olive.json"]
    subprocess.run(command, cwd=folder, env=os.environ | {"CI": "1"}, check=True, stdout=sys.stderr)
    found = json.loads((folder / "olive/model_config.json").read_text())["config"]["inference_settings"] or {}
    options = found.get("session_options") or {}
    return {
        "intra_op_num_threads": options.get("intra_op_num_threads") or 0,
        "execution_mode": "parallel" if options.get("execution_mode") else "sequential",
        "graph_optimization_level": LEVELS[options.get("graph_optimization_level", 99)],
    }


def measure(model, folder, olive):
    plain, configs = folder / "plain.toml", {AUTO: folder / "auto.toml", TUNED: folder / "tuned.toml"}
    plain.write_text(DEFAULTS)
    configs[AUTO].write_text(f'{DEFAULTS}cpus_shared_by = {COUNT}\nsession.intra_op_num_threads = "auto"')
    start = time.perf_counter()
    changes = epconfig("tune", plain, "-o", configs[TUNED], "--model", model)["changes"]
    notes = {AUTO: f"cpus_shared_by = {COUNT}", TUNED: f"found {changes} in {time.perf_counter() - start:.0f} s"}
    if olive:
        start = time.perf_counter()
        settings = with_olive(olive, model, folder)
        notes[OLIVE], configs[OLIVE] = f"found {settings} in {time.perf_counter() - start:.0f} s", folder / "olive.yaml"
        configs[OLIVE].write_text(json.dumps({"providers": ["cpu"], "session": settings}))

    def compared(names, count):
        options = ("--model", model, "--rounds", ROUNDS, "--seconds", SECONDS)
        results = epconfig("bench", plain, *map(configs.get, names), *options, count=count)["results"]
        for name, result in zip(names, results[1:], strict=True):
            ratio, label = result["throughput_ratio"], name if count == COUNT else f"{name}, in one process"
            yield label, ratio["median"], f"{ratio['min']:.2f} to {ratio['max']:.2f}; {notes[name]}"

    yield from compared(list(configs), COUNT)
    if olive:  # One process is what it tunes for.
        yield from compared([OLIVE], 1)
