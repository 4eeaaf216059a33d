"""What runs in a Ray driver and its workers. Ray leaves threads and signal handlers, so pytest's process is not it."""

import os
from contextlib import ExitStack
from typing import NamedTuple

import ray

from epconfig import EpconfigError


def start(folder):
    os.setsid()  # So that whatever Ray leaves can be ended as a group.
    ray.init(
        address="local",
        num_cpus=8,
        num_gpus=2,
        resources={"TPU": 0},  # If it found one, Ray would ask the cloud's metadata service about it.
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )
    return ray.util.get_node_ip_address()


def stop():
    ray.shutdown(wait_for_processes=True)


def embed_by_recipe(text, folder, tokens):
    names, before = {"__name__": "__main__"}, os.getcwd()
    os.chdir(folder)
    try:
        exec(text, names)
        return names["embed"](ray.data.from_items(tokens, override_num_blocks=4)).take_all()
    finally:
        os.chdir(before)


def in_task(options, function, *arguments):
    return ray.get(ray.remote(function).options(**options).remote(*arguments))


class _Actor:
    def __init__(self, jobs):
        self.outcomes = [job() for job in jobs]

    def results(self):
        return self.outcomes


def in_actors(options, *jobs):
    """An actor for each item of `options`, all alive at once. Each does every job in its constructor."""
    with ExitStack() as stack:
        actors = [ray.remote(_Actor).options(**each).remote(jobs) for each in options]
        for actor in actors:
            stack.callback(ray.kill, actor)
        return ray.get([actor.results.remote() for actor in actors])


def in_data_pool(options, job):
    class Stage:
        def __init__(self):
            self.outcome = job()

        def __call__(self, row):
            return {"outcome": self.outcome}

    pool = ray.data.ActorPoolStrategy(size=1)
    return ray.data.range(1).map(Stage, compute=pool, **options).take_all()[0]["outcome"]


class Outcome(NamedTuple):
    report: object
    threads: int
    cards: list[str]
    """Those that Ray gave."""
    visible: str | None


def create(factory):
    return _outcome(factory.create, lambda session: session.report)


def hand_over(factory, model, instead=None):
    """As a library that makes its own session."""
    import onnxruntime

    return _outcome(lambda: onnxruntime.InferenceSession(model, **(instead or factory.to_kwargs())), factory.verify)


def create_with_the_other_card(factory):
    """The first session is made while another card is the visible one, as in a worker's earlier task."""
    given = os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ["CUDA_VISIBLE_DEVICES"] = str(1 - int(given))
    create(factory)
    os.environ["CUDA_VISIBLE_DEVICES"] = given
    return create(factory)


def threads_of(factory):
    return create(factory).threads


def _outcome(make, report_of):
    """Or else epconfig's error."""
    try:
        session = make()
        report = report_of(session)
    except EpconfigError as failure:
        return failure
    threads = session.get_session_options().intra_op_num_threads
    return Outcome(report, threads, list(map(str, ray.get_gpu_ids())), os.environ.get("CUDA_VISIBLE_DEVICES"))
