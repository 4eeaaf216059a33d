import json

import jsonschema
import pytest
import tomli
import yaml

from epconfig import validate
from tests.support.commands import epconfig
from tests.support.models import ROOT

CASES = [json.loads(line) for line in (ROOT / "tests/checks/cases.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def schema():
    printed = json.loads(epconfig("schema").stdout)
    jsonschema.Draft7Validator.check_schema(printed)
    return jsonschema.Draft7Validator(printed)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.*ml")), ids=lambda path: path.name)
def test_it_accepts_every_sample(schema, path):
    schema.validate((tomli.loads if path.suffix == ".toml" else yaml.safe_load)(path.read_text()))


def test_it_accepts_every_case_that_has_no_error(schema):
    sound = [case["config"] for case in CASES if case["expect"] == "accepted"]
    assert len(sound) > 10
    for config in sound:
        schema.validate(config)


@pytest.mark.parametrize(
    "text",
    [
        "Providers: CUDA, cpu",
        "providers: [CUDAExecutionProvider]\nCUDA: {GPU-MEM-LIMIT: 4 GB}",
        "providers: [cuda]\ncuda: {gpu_mem_limit: 4e9, use_tf32: 'Off', prefer_nhwc: 1, device_id: '1'}",
        "providers: [cuda]\ncuda: {arena_extend_strategy: same-as-requested, user_compute_stream: 0}",
        "providers: [cpu]\nversion: '1'\nonnxruntime: 1.22\nsession:\nenv: {dev: }",
        "providers: [cpu]\nsession: {graph_optimization_level: ORT_ENABLE_ALL, logid: 7, intra_op_num_threads: null}",
        "providers: [cpu]\nsession: {entries: {session: {intra_op: {allow_spinning: no}}, ep.cuda.x: 1}}",
        "providers: [tensorrt]\nshapes: {input: {'1': {min: 1x3, opt: [2, 3], max: ['4', 3]}}}",
        "providers: [cpu]\nsession: {intra_op_num_threads: 3, entries: {session.intra_op_thread_affinities: [[1], 2]}}",
    ],
)
def test_it_accepts_the_spellings_that_validate_accepts(schema, write, text):
    assert [found for found in validate(write(text, "c.yaml")) if found.severity == "error"] == []
    schema.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "provders: [cuda]",
        "providers: [cudo]",
        "cuda: {gpu_mem_limt: 1}",
        "cuda: {gpu_mem_limit: lots}",
        "cuda: {device_id: -1}",
        "cuda: {use_tf32: 2}",
        "cuda: {cudnn_conv_algo_search: FAST}",
        "session: {entries: {session.disable_prepackin: true}}",
        "shapes: {x: {mni: [1]}}",
        "env: {prod: {tensorrt: {trt_builder_optimization_level: 6}}}",
        "env: {prod: {extends: base.yaml}}",
    ],
)
def test_it_refuses_mistakes(schema, text):
    assert not schema.is_valid(yaml.safe_load(text))


def test_every_key_has_a_description_and_choices_are_offered(schema):
    def keys_in(node):
        for key, inner in node.get("properties", {}).items():
            yield key, inner
            yield from keys_in(inner)

    tables = schema.schema["definitions"]
    described = [*keys_in(schema.schema), *keys_in({"properties": tables})]
    assert len(described) > 200
    assert [key for key, inner in described if not inner["description"]] == []
    offered = tables["cuda"]["properties"]["cudnn_conv_algo_search"]["anyOf"][0]
    assert offered == {"enum": ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"]}
