"""One look at a model, for one creation or validation. Its graph is read at most once, and only on need."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from epconfig.errors import ModelError
from epconfig.model.data import ModelData, check_data_file, is_ort_format

if TYPE_CHECKING:
    from epconfig.model.graph import Graph

# The key that every tensor with external data has, as protobuf writes it.
_EXTERNAL_DATA_MARK = b"\x0a\x08location"


@dataclass
class Inspection:
    model: ModelData
    data_folder_setting: str | None = None

    @cached_property
    def graph(self) -> "Graph | None":
        """None for a .ort model, which only onnxruntime can read."""
        if is_ort_format(self.model):
            return None
        from epconfig.model.graph import read_graph

        return read_graph(self.model)

    @property
    def data_folder(self) -> str | None:
        beside_model = self.model.path and os.path.dirname(self.model.path)
        return self.model.external_data_dir or self.data_folder_setting or beside_model

    @cached_property
    def data_files(self) -> dict[str, int]:
        """The path of each external data file, with the least size that it can have."""
        if self.model.content is not None and _EXTERNAL_DATA_MARK not in self.model.content:
            return {}
        names = self.graph.external_data if self.graph else {}
        return {os.path.join(self.data_folder or "", name): size for name, size in names.items()}

    @property
    def files(self) -> list[str]:
        """Everything that the model consists of on disk, or was made from."""
        paths = [self.model.path, *self.data_files] if self.model.path else list(self.data_files)
        if self.model.path and self.graph:  # Where the model's own data lies, whichever folder is read instead.
            paths += [os.path.join(os.path.dirname(self.model.path), name) for name in self.graph.external_data]
        return [*paths, *self.model._sources]

    def check_data_folder(self) -> None:
        """onnxruntime would take same-named files from the working directory, whichever model they belong to."""
        given, configured = self.model.external_data_dir, self.data_folder_setting
        if given and configured and os.path.realpath(given) != os.path.realpath(configured):
            raise ModelError(
                f"external_data_dir is {given}, but a session entry says that external data is in {configured}: "
                "keep one of the two"
            )
        if self.data_folder is None and (files := self.data_files):
            raise lacks_folder(self.model, next(iter(files)))

    def check_whole(self) -> None:
        """Raise if the model or its external data is damaged. This reads the graph."""
        if self.graph:
            for path, size in self.data_files.items():
                check_data_file(path, size, self.model)


def lacks_folder(model: ModelData, data_file: str) -> ModelError:
    return ModelError(
        f"{model} keeps its weights in {data_file}, but no folder is named for that file: "
        "pass the model's path, or ModelData.from_bytes(content, external_data_dir=...)"
    )
