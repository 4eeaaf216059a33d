"""Stand-in CUDA and TensorRT libraries, on which the installed wheel's own providers load with no card.

Parsing, loading, ordering and placement are onnxruntime's. No kernel runs, so outputs and timings mean nothing.
By hand: LD_LIBRARY_PATH=$(python -m tests.support.nullgpu FOLDER) epconfig run ...
"""

import importlib.util
import mmap
import re
import shutil
import subprocess
import sys
from pathlib import Path

BEHAVIOUR = Path(__file__).with_suffix(".c")
LOADED_AT_RUN_TIME = {"libcuda.so.1", "libcudnn.so.9", "libcufft.so.12", "libnvinfer_plugin.so.10"}
NAME_FOR_DLSYM = re.compile(rb"\0(cu(?:dnn|fft)?[A-Z]\w+)(?=\0)")


def provider_libraries():
    capi = Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi"
    return [capi / f"libonnxruntime_providers_{name}.so" for name in ("cuda", "tensorrt")]


def obstacle():
    """Why the stand-ins cannot be built here, if they cannot."""
    if sys.platform != "linux" or not all(map(Path.exists, provider_libraries())):
        return "stand-in GPU libraries need onnxruntime-gpu on Linux"
    if not all(map(shutil.which, ("cc", "nm", "readelf"))):
        return "stand-in GPU libraries need a C compiler and binutils"
    return None


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE).stdout


def linked_libraries():
    return set(re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", output_of("readelf", "-d", *provider_libraries())))


def build(folder):
    providers = provider_libraries()
    libraries = linked_libraries()
    imports = re.findall(r" U ((?:_*cu|nv|create|get)\w+)(?:@(lib\S+))?$", output_of("nm", "-D", *providers), re.M)
    with providers[0].open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        looked_up = {name.decode() for name in NAME_FOR_DLSYM.findall(content)}
    cuda_major = next(re.findall(r"\d+", name)[0] for name in libraries if name.startswith("libcudart"))
    written = set(re.findall(r"^(?!static)\w[\w ]*[ *](\w+)\(", BEHAVIOUR.read_text(), re.M))

    folder.mkdir(parents=True, exist_ok=True)
    generated, script = folder / "generated.c", folder / "versions.map"
    for library in sorted(libraries | LOADED_AT_RUN_TIME):
        names = {name for name, home in imports if home in (library, "")}
        names |= looked_up if library in LOADED_AT_RUN_TIME else set()
        generated.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(names - written)))
        script.write_text(f"{library} {{ global: *; }};\n")
        linking = f"-Wl,-Bsymbolic,-soname,{library},--version-script={script}"
        flags = ["-shared", "-fPIC", "-w", f"-DCUDA_MAJOR={cuda_major}", linking]
        output_of("cc", *flags, BEHAVIOUR, generated, "-o", folder / library)
    generated.unlink()
    script.unlink()
    (folder / "libnvinfer_plugin.so").unlink(missing_ok=True)
    (folder / "libnvinfer_plugin.so").symlink_to("libnvinfer_plugin.so.10")
    return folder.resolve()


if __name__ == "__main__":
    print(build(Path(sys.argv[1])))
