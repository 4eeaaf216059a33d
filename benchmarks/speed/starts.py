"""create_session with cache_dir, beside a plain InferenceSession."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time

HIT = "from the cache"
NEW_PROCESS = "from the cache, first call of a process"
FILLING = "filling the cache"

PAIRS, FEW_PAIRS, RUN_SECONDS = 31, 9, 1
TOKENS = 32


def plain(model, config):
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def ours(model, config):
    """From the file on disk each time, so reading and checking it count too."""
    import epconfig

    return epconfig.create_session(config, model)


def seconds(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    elapsed = time.perf_counter() - start
    del result  # Freeing a session is not part of making it.
    return elapsed


def in_turns(time_of, pairs):
    """The order flips with every pair, so that drift favours neither."""
    times = [{way: time_of(way) for way in (plain, ours)[:: -1 if pair % 2 else 1]} for pair in range(pairs)]
    ratios = [pair[plain] / pair[ours] for pair in times]
    low, median, high = statistics.quantiles(ratios, n=4)
    medians = [
        f"{way.__name__} {statistics.median(pair[way] for pair in times) * 1000:.1f} ms" for way in (plain, ours)
    ]
    return median, f"quartiles {low:.2f} and {high:.2f}; {', '.join(medians)}"


def feeds_for(session):
    import numpy as np

    random = np.random.default_rng(0)
    tokens = random.integers(1, 100, (1, TOKENS))
    known = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    known |= {"input": tokens, "input_lengths": np.array([TOKENS]), "scales": np.float32([0, 1, 0])}  # No noise.
    known |= {"style": np.float32(random.normal(0, 0.1, (1, 256))), "speed": np.float32([1])}
    return {tensor.name: known[tensor.name] for tensor in session.get_inputs()}


def measure(model, folder):
    import numpy as np

    config, cache = folder / "cached.toml", folder / "cache"
    config.write_text('providers = ["cpu"]\ncache_dir = "cache"')
    ours(model, config)
    sessions = [plain(model, config), ours(model, config)]
    feeds = feeds_for(sessions[0])
    assert sessions[1].report.cache.status == "hit"
    np.testing.assert_array_equal(*(session.run(None, feeds)[0] for session in sessions))
    del sessions
    os.sync()

    def in_a_new_process(way, counted):
        command = [sys.executable, __file__, way.__name__, model, config]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[counted]

    def without(part):
        def time_of(way):
            if way is ours:
                part()
            return seconds(way, model, config)

        return time_of

    def forget_the_files():
        """As after a copy, which leaves only what is known by content."""
        for note in cache.glob("*/digests/*"):
            if isinstance(json.loads(note.read_text())[0], str):
                note.unlink()

    def running(way):
        # One session at a time: an idle one's threads would spin on the same cores.
        session, times = way(model, config), []
        session.run(None, feeds)
        while sum(times) < RUN_SECONDS:
            times.append(seconds(session.run, None, feeds))
        return statistics.median(times)

    yield HIT, *in_turns(lambda way: seconds(way, model, config), PAIRS)
    yield NEW_PROCESS, *in_turns(lambda way: in_a_new_process(way, "call"), FEW_PAIRS)
    yield f"{NEW_PROCESS}, with its imports", *in_turns(lambda way: in_a_new_process(way, "all"), FEW_PAIRS)
    yield "from a copied cache, hashing every file", *in_turns(without(forget_the_files), FEW_PAIRS)
    yield "run(), with the same bits", *in_turns(running, FEW_PAIRS)
    yield FILLING, *in_turns(without(lambda: shutil.rmtree(cache)), FEW_PAIRS)
    shutil.rmtree(cache)
    os.sync()


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    importing = sum(seconds(__import__, module) for module in ["onnxruntime", *["epconfig"] * (name == "ours")])
    call = seconds({"plain": plain, "ours": ours}[name], *arguments)
    print(json.dumps({"call": call, "all": importing + call}))
