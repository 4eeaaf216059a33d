import pytest


@pytest.fixture(scope="session")
def two_cards(machines):
    """The environment of a process in which CUDA loads, on stand-ins that compute nothing."""
    return {"LD_LIBRARY_PATH": str(machines.libraries()[0].parent), "NULLGPU_DEVICES": "2"}


@pytest.fixture(scope="session")
def no_card():
    return {"CUDA_VISIBLE_DEVICES": "", "NULLGPU_DEVICES": "0"}
