"""ModelData: a model that has passed the checks that need no parsing."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from epconfig.errors import ModelError

if TYPE_CHECKING:
    from epconfig.model.variables import VariableProfileTable

_HEAD_BYTES = 64
_AGAIN = "download or export it again"


class NotFetchedError(ModelError):
    """The file is not on this machine, which in CI is usual and no fault of the config."""


@dataclass(frozen=True)
class ModelData:
    """An ONNX or ORT model, in a file or in memory. Make one with `from_file` or `from_bytes`."""

    path: str | None = None
    content: bytes | None = field(default=None, repr=False)
    external_data_dir: str | None = None
    _sources: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The files that `optimize` made it from, which no saved model may overwrite."""
    _optimized_for: "VariableProfileTable | None" = field(default=None, repr=False, compare=False)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "ModelData":
        path = os.fspath(path)
        if not path:
            raise ModelError("the model's path is empty")
        _check_head(f"model {path}", head_of(path, f"model {path}"))
        return cls(path=str(Path(path).absolute()))

    @classmethod
    def from_bytes(
        cls, content: bytes | bytearray | memoryview, external_data_dir: str | os.PathLike[str] | None = None
    ) -> "ModelData":
        """Bytes that refer to external data need the folder of those files."""
        if isinstance(content, str | int | os.PathLike):
            raise ModelError(
                f"from_bytes takes a model's bytes, not {type(content).__name__}: use from_file for a path"
            )
        content = bytes(content)
        _check_head("the model given as bytes", content[:_HEAD_BYTES])
        folder = None if external_data_dir is None else os.path.abspath(external_data_dir)
        return cls(content=content, external_data_dir=folder)

    def optimize(self, table: "VariableProfileTable") -> "ModelData":
        """A copy with the table's inputs and outputs, at its shapes, less all that those outputs do not need."""
        from epconfig.model.editing import optimize

        return optimize(as_model(self), table)

    def __str__(self) -> str:
        if self._optimized_for is not None:
            return "the optimized model"
        return f"model {self.path}" if self.path else "the model given as bytes"


ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelData


def as_model(model: ModelLike) -> ModelData:
    if isinstance(model, ModelData):
        # Its file may have changed since.
        return ModelData.from_file(model.path) if model.path else model
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelData.from_bytes(model)
    if isinstance(model, str | os.PathLike):
        return ModelData.from_file(model)
    raise ModelError(f"a model is a path, bytes or ModelData, not {type(model).__name__}")


def is_ort_format(model: ModelData) -> bool:
    head = head_of(model.path, str(model)) if model.path else model.content or b""
    return head[4:8] == b"ORTM"


def check_data_file(path: str, size: int, model: ModelData) -> None:
    """Raise unless an external data file holds the `size` bytes that the model expects."""
    label = f"external data file {path} of {model}"
    _check_pointer(label, head_of(path, label, "copy it there along with the model"))
    if (actual := os.path.getsize(path)) < size:
        raise ModelError(f"{label} is truncated, at {actual:,} of {size:,} bytes: {_AGAIN}")


def head_of(path: str, label: str, if_absent: str = "check the path") -> bytes:
    if os.path.isdir(path):
        raise ModelError(f"{label} is a folder: name the model file inside it")
    try:
        with open(path, "rb") as file:
            return file.read(_HEAD_BYTES)
    except FileNotFoundError:
        raise NotFetchedError(f"{label} does not exist: {if_absent}") from None
    except (OSError, ValueError) as failure:
        raise ModelError(f"{label} cannot be read: {getattr(failure, 'strerror', failure)}") from None


def damaged(model: ModelData) -> ModelError:
    return ModelError(f"{model} is truncated, or is not an ONNX model: {_AGAIN}")


def _check_head(label: str, head: bytes) -> None:
    if not head:
        raise ModelError(f"{label} is empty: {_AGAIN}")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelError(f"{label} is a web page: download the file itself, not the page that shows it")
    _check_pointer(label, head)


def _check_pointer(label: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise NotFetchedError(f"{label} is a Git LFS pointer, not the file itself: run `git lfs pull`")
