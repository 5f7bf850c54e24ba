"""Compiles .proto text, which is all that a registry without `format=serialized` returns."""

import base64
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from eventbus.formats.base import DecodeError

_TIMEOUT = 30
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]*")
_IMPORT = re.compile(r"""^[^/\n]*?\bimport\s+(?:public\s+|weak\s+)?["']([^"'\n]+)["']""", re.M)
# A registry's names become paths, so none may lead out of the folder or pass for an option.
_FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


def descriptors(schemas: Mapping[str, str], bundled: Callable[[str], bytes]) -> dict[str, bytes]:
    """Each schema's serialized file descriptor, by its file name. It may wait for protoc.

    `bundled` gives the descriptor of a well-known file, which a registry leaves out.
    """
    texts = {name: text for name, text in schemas.items() if not _BASE64.fullmatch(text)}
    files = {name: base64.b64decode(text) for name, text in schemas.items() if name not in texts}
    if not texts:
        return files
    wanted = [name for text in texts.values() for name in _IMPORT.findall(text)]
    imported: dict[str, FileDescriptorProto] = {}
    for name in wanted:
        if name not in texts and name not in imported:
            imported[name] = FileDescriptorProto.FromString(files.get(name) or bundled(name))
            imported[name].name = name
            wanted += imported[name].dependency
    compiled = _compile(texts, FileDescriptorSet(file=imported.values()))
    return files | {file.name: file.SerializeToString() for file in compiled.file}


def _compile(texts: Mapping[str, str], imported: FileDescriptorSet) -> FileDescriptorSet:
    if importlib.util.find_spec("grpc_tools") is None:
        raise DecodeError(
            "the registry sent .proto text, and not the descriptor that was asked for with "
            "format=serialized, as Apicurio 2 and older versions of Confluent's and Redpanda's "
            'registries do. To read it, run: pip install "grpcio-tools"'
        )
    with tempfile.TemporaryDirectory(prefix="eventbus-proto-") as name:
        folder = Path(name)
        for file, text in texts.items():
            if not _FILE_NAME.fullmatch(file):
                raise ValueError(f"it refers to {file[:100]!r}, which is no file name")
            (path := folder / "in" / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        (folder / "imported").write_bytes(imported.SerializeToString())
        options = ["--proto_path=in", "--descriptor_set_in=imported", "--descriptor_set_out=out"]
        # In a process of its own, since protoc prints its errors, and can abort.
        command = [sys.executable, "-m", "grpc_tools.protoc", *options, *texts]
        try:
            result = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"protoc has taken over {_TIMEOUT} s") from None
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines()
            errors = [
                line for line in lines if line.startswith((*texts,)) and "warning" not in line
            ]
            problem = (errors or lines[-1:] or [f"exit status {result.returncode}"])[0]
            raise DecodeError(f"its .proto text does not compile: {problem[:300].rstrip('.')}")
        return FileDescriptorSet.FromString((folder / "out").read_bytes())
