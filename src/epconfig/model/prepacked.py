"""The prepacked weights that onnxruntime notes in a model that it saves."""

from collections.abc import Collection
from pathlib import Path

from epconfig.model.data import ModelData
from epconfig.model.graph import external_tensors, read_proto


def keep_prepacked(path: Path, operators: Collection[str]) -> None:
    """Every other operator then packs its weights afresh. A note reads `prepacked_0: MatMul+HASH|OFFSET;...`."""
    proto = read_proto(ModelData(str(path)))
    for tensor in external_tensors(proto):
        for note in list(tensor.external_data):
            if note.key.startswith("prepacked") and note.value.partition("+")[0] not in operators:
                tensor.external_data.remove(note)
    path.write_bytes(proto.SerializeToString())
