"""An arena lasts until its process ends, so each test that makes one has a process of its own."""

import sys

import pytest

from tests.support.commands import as_json, output_of
from tests.support.findings import verdict
from tests.support.models import ROOT

PRELUDE = """
import numpy as np, onnxruntime, pytest, sys
from epconfig import *
from tests.support.findings import logged, refused, summary
from tests.support.running import content

COPY = content("g (float[n, 2] x) => (float[n, 2] y) { y = Identity(x) }")

def hold(session, mebibytes):
    executor = Executor(session)
    return executor.execute({"x": np.ones((mebibytes * 2**17, 2), np.float32)}, {"y": executor.device})

def check_one_budget(create):
    first, second = create(), create()
    held = hold(first, 40)
    with pytest.raises(EpconfigError, match="Available memory"):
        hold(second, 40)
    del held
    hold(second, 40)
"""
LIMITED = 'shared = true\nmax_mem = "64MiB"\narena_extend_strategy = "same_as_requested"'


def run(program, *arguments):
    output_of(sys.executable, "-c", f"{PRELUDE}\nif True:{program}", *arguments, cwd=ROOT)


def test_sessions_from_a_file_draw_on_one_arena_and_others_do_not(write):
    run(
        """
        check_one_budget(lambda: create_session(sys.argv[1], COPY))
        hold(SessionFactory(["cpu"]).create(COPY), 100)
        """,
        write(f'providers = ["cpu"]\n[cpu_arena]\n{LIMITED}'),
    )


def test_another_librarys_sessions_share_it_too():
    run(
        """
        arena = ArenaSettings(shared=True, max_mem="64MiB", arena_extend_strategy="same_as_requested")
        factory = SessionFactory(["cpu"], cpu_arena=arena)
        check_one_budget(lambda: onnxruntime.InferenceSession(COPY, **factory.to_kwargs()))
        apart = onnxruntime.InferenceSession(COPY, providers=["CPUExecutionProvider"])
        assert refused(factory.verify, apart)[0].code == "not-applied"
        """
    )


def test_shrinking_gives_an_arenas_memory_back(write):
    run(
        """
        session = create_session(sys.argv[1], COPY)
        hold(session, 1)
        hold(session, 40)  # Its block is free again, but too small for the next, and it counts against the limit.
        with pytest.raises(ModelError, match="Available memory"):
            hold(session, 50)
        Executor(session).execute({"x": np.ones((1, 2), np.float32)}, options=RunOptions(shrink_arenas=True))
        hold(session, 50)
        """,
        write(f'providers = ["cpu"]\n[cpu_arena]\n{LIMITED}'),
    )


@pytest.mark.machine("full")
def test_each_card_has_its_own_shared_arena(write):
    run(
        """
        create = lambda card: create_session(sys.argv[1], COPY, overrides={"device_id": card})
        on_the_first = hold(create(0), 25)  # The input is copied to the card, so it takes twice that.
        first, second = create(1), create(1)
        held = hold(first, 25)
        with pytest.raises(EpconfigError, match="Available memory"):
            hold(second, 25)
        del held
        hold(second, 25)
        """,
        write(f'providers = ["cuda"]\n[cuda_arena]\n{LIMITED}'),
    )


@pytest.mark.machine("full")
def test_sharing_one_arena_shares_every_one_and_says_so():
    run(
        """
        SessionFactory(["cuda"], cuda_arena={"shared": True}).create(COPY)
        with logged() as messages:
            SessionFactory(["cuda"], cpu_arena={"shared": True}).create(COPY)
        assert "also puts the session on the arena of cuda:0" in messages[0]
        factory = SessionFactory([CUDAProviderOptions(enable_cuda_graph=True)], cpu_arena={"shared": True})
        assert summary(refused(factory.create, COPY)) == [("graph-capture", "cpu_arena.shared")]
        """
    )


@pytest.mark.machine("no_cuda")
def test_a_skipped_provider_needs_no_arena():
    run(
        """
        factory = SessionFactory(["cuda", "cpu"], cuda_arena={"shared": True})
        hold(factory.create(COPY), 1)
        factory.to_kwargs()
        """
    )


def test_every_setting_is_taken_and_a_later_session_cannot_change_one():
    run(
        """
        create = lambda **arena: SessionFactory(["cpu"], cpu_arena={"shared": True, **arena}).create(COPY)
        sizes = [name for name in ArenaSettings.model_fields if name.endswith(("_bytes", "_chunk"))]
        settings = dict.fromkeys(sizes, "4MiB") | {"max_mem": "8GiB"}
        for same in (settings, settings, {}, {"max_mem": 8 * 2**30}):
            hold(create(**same), 1)
        findings = refused(create, max_mem="1GiB", arena_extend_strategy="same_as_requested")
        assert [found.key for found in findings] == ["cpu_arena.max_mem", "cpu_arena.arena_extend_strategy"]
        assert "made the arena of cpu with 8589934592" in findings[0].message
        """
    )


@pytest.mark.machine("full")
def test_a_limit_that_the_weights_exceed_is_named(tmp_path):
    run(
        """
        from pathlib import Path
        from tests.support.models import matmul
        factory = SessionFactory(["cuda"], cuda_arena={"shared": True, "max_mem": 1024})
        findings = refused(factory.create, matmul(Path(sys.argv[1])))
        assert summary(findings) == [("refused-by-runtime", "cuda_arena.max_mem")], findings
        """,
        tmp_path / "m.onnx",
    )


@pytest.mark.parametrize(
    ("providers", "text", "expected"),
    [
        ("cuda", "cpu_arena.shared = true\ncuda_arena = { shared = true, max_mem = '2GiB' }", None),
        ("cpu", "cpu_arena.max_mem = '1GiB'", "warning ignored-option cpu_arena.max_mem"),
        ("cpu", "cpu_arena = { shared = true, max_mem = 512 }", "warning suspicious-value cpu_arena.max_mem"),
        (
            "cpu",
            "cpu_arena.max_dead_bytes_per_chunk = '2GiB'",
            "error invalid-value cpu_arena.max_dead_bytes_per_chunk",
        ),
        ("cpu", "cuda_arena.shared = true", "warning ignored-option cuda_arena"),
        ("cuda", "cuda_arena.shared = true\nenv.dev.providers = ['cpu']", None),
        ("cpu", "cuda_arena.shared = true\nenv.prod.providers = ['cuda']", None),
        ("cuda", "cuda_arena.shared = true\ncuda.gpu_mem_limit = '1GiB'", "warning ignored-option cuda.gpu_mem_limit"),
        (
            "cuda",
            "cuda_arena.shared = true\ncuda.enable_cuda_graph = true",
            "error graph-capture cuda.enable_cuda_graph",
        ),
        (
            "cpu",
            "cpu_arena.shared = true\nsession.enable_cpu_mem_arena = false",
            "error conflicting-options session.enable_cpu_mem_arena",
        ),
        (
            "cpu",
            "cpu_arena.shared = true\nsession.entries.'session.use_env_allocators' = false",
            "error conflicting-options session.entries.session.use_env_allocators",
        ),
    ],
)
def test_arena_settings_are_validated(write, providers, text, expected):
    assert verdict(write(f"providers = ['{providers}']\n{text}")) == ([expected] if expected else [])


def test_show_lists_the_entry_that_sharing_adds(write):
    added = as_json("show", write("providers: [cpu]\ncpu-arena: {shared: yes}", "config.yaml"))["added"]
    assert "session.entries.session.use_env_allocators" in [addition["key"] for addition in added]
