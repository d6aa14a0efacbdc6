"""Packs a file's operators into a wheel whose users need neither Halide nor a compiler."""

import importlib.util
import json
import keyword
import re
import sys
import sysconfig
import tempfile
from dataclasses import replace
from pathlib import Path

from wheel.wheelfile import WheelFile

from ..._spec.operators import FORMAT_VERSION, KernelId, OperatorSpec
from ..._version import VERSION
from ..codegen import targets
from ..errors import BuildError, Refusal
from ..frontend.declaration import Declaration
from ..frontend.discovery import declarations_in
from .ahead_of_time import build_library
from .cache import Cache, open_cache
from .extern import ExternCode
from .linking import SHARED_SUFFIX, Library, template
from .special import build_special, link_special, tuned_requests

_VERSION_PATTERN = r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?"
# The package's name is also its namespace in torch.ops.
_TAKEN_NAMES = {
    "halide",
    "halide_torch",
    "torch",
    "aten",
    "prim",
    "prims",
    *sys.stdlib_module_names,
}


def build_wheel(source: Path, name: str, version: str, folder: Path) -> Path:
    if not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise BuildError(
            f"the name must be one that Python can import, such as my_ops; got {name!r}"
        )
    if name in _TAKEN_NAMES:
        raise BuildError(f"the name {name!r} is taken by Python or torch")
    if not re.fullmatch(_VERSION_PATTERN, version):
        raise BuildError(f"the version must look like 1.2.0, got {version!r}")
    declarations = _load(source)
    specs = [declaration.spec for declaration in declarations]
    members = [member for declaration in declarations for member in declaration.family()]
    cache = open_cache()
    try:
        library = build_library(declarations, cache)
        tuned = build_special(
            [r for member in members for r in tuned_requests(member, targets.all_targets())], cache
        )
    finally:
        cache.tidy()

    tag = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
    with tempfile.TemporaryDirectory() as temporary:
        package, info = Path(temporary, name), Path(temporary, f"{name}-{version}.dist-info")
        package.mkdir()
        info.mkdir()
        _link(library, members, package, cache)
        link_special(tuned, package)
        (package / "py.typed").touch()
        (package / "__init__.py").write_text(
            template("package.py.in").substitute(
                names=[spec.family or spec.key for spec in specs],
                signatures="\n".join(map(_typed_signature, specs)),
                format_version=FORMAT_VERSION,
                version=VERSION,
            )
        )
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            f"Requires-Python: >=3.11\nRequires-Dist: halide-torch>={VERSION}\n"
        )
        (info / "WHEEL").write_text(
            f"Wheel-Version: 1.0\nGenerator: halide-torch {VERSION}\n"
            f"Root-Is-Purelib: false\nTag: {tag}\n"
        )
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{name}-{version}-{tag}.whl"
        with WheelFile(path, "w") as archive:
            archive.write_files(temporary)
    return path


def _link(library: Library, declarations: list[Declaration], package: Path, cache: Cache) -> None:
    """Kernels with extern stages are tied to this torch, so they get libraries of their own."""
    groups: dict[tuple[str, bool], list[KernelId]] = {}
    for kernel, (index, _) in library.manifest.kernels.items():
        if library.kernels[index].facts["stages"]:
            groups.setdefault((kernel.operator, kernel.target == "cuda"), []).append(kernel)
    portable = library.part(lambda kernel: not any(kernel in group for group in groups.values()))
    kept = portable.manifest
    portable.manifest = replace(library.manifest, kernels=kept.kernels, tables=kept.tables)

    by_key = {declaration.spec.key: declaration for declaration in declarations}
    records = []
    for (key, cuda), kernels in groups.items():
        try:
            code = ExternCode(by_key[key], cuda)
        except Refusal as refusal:
            print(f"warning: {key}: {refusal}", file=sys.stderr)
            portable.manifest.refusals |= dict.fromkeys(kernels, str(refusal))
            continue
        file = f"extern_{key}_{'cuda' if cuda else 'cpu'}{SHARED_SUFFIX}"
        code.link(library.part(kernels.__contains__), package / file, cache, relocatable=True)
        site = code.torch.folder.parent
        needs = [path.relative_to(site) for path in code.installed if path.is_relative_to(site)]
        records.append(
            {
                "file": file,
                "kernels": kernels,
                "torch": code.torch.version,
                "cuda": code.torch.cuda if cuda else None,
                "needs": [path.as_posix() for path in needs if path.suffix != ".lib"],
            }
        )
    if records:
        (package / "extern.json").write_text(json.dumps(records))
    portable.link(package / f"kernels{SHARED_SUFFIX}")


def _load(source: Path) -> list[Declaration]:
    module_spec = importlib.util.spec_from_file_location(f"_operators_{source.stem}", source)
    if not source.is_file() or module_spec is None or module_spec.loader is None:
        raise BuildError(f"{source} is not a Python file")
    sys.path.insert(0, str(source.resolve().parent))  # As `python ops.py` would.
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    declarations = declarations_in(module)
    keys = [declaration.spec.family or declaration.spec.key for declaration in declarations]
    if not keys:
        raise BuildError(f"{source} has no @ht.operator at its top level")
    if repeated := {key for key in keys if keys.count(key) > 1}:
        raise BuildError(f"{source} has more than one operator named {min(repeated)}")
    return declarations


def _typed_signature(spec: OperatorSpec) -> str:
    parameters = [
        f"{a.name}: {a.python_type}{' | None' * a.optional}{' = ...' * (a in spec.defaulted)}"
        for a in spec.inputs
    ]
    keywords = [f"{name}: {type(value).__name__} = ..." for name, value in spec.parameters]
    parameters += ["*", *keywords] if keywords else []
    tensors = ", ".join(["Tensor"] * len(spec.outputs))
    returns = tensors if len(spec.outputs) == 1 else f"tuple[{tensors}]"
    return f"    def {spec.family or spec.key}({', '.join(parameters)}) -> {returns}: ..."
