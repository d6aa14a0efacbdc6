"""Packs a file's operators into a wheel whose users need neither Halide nor a compiler."""

import importlib.util
import json
import keyword
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ..._spec.operators import FORMAT_VERSION, KernelId, OperatorSpec
from ..._version import VERSION
from ..binding import targets
from ..errors import BuildError, Refusal
from ..frontend.declaration import Declaration
from ..frontend.discovery import declarations_in
from .ahead_of_time import build_library, members_of
from .archive import write_wheel
from .cache import Cache, open_cache
from .extern import ExternCode
from .linking import SHARED_SUFFIX, Library, template
from .special import build_special, link_special, tuned_requests, wide_requests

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


def build_wheel(
    source: Path, name: str, version: str, folder: Path, dtypes: Sequence[str], cuda: bool
) -> Path:
    """`dtypes` and `cuda` say which kernels it holds."""
    if not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise BuildError(
            f"the name must be one that Python can import, such as my_ops; got {name!r}"
        )
    if name in _TAKEN_NAMES:
        raise BuildError(f"the name {name!r} is taken by Python or torch")
    try:
        normalized = Version(version)
    except InvalidVersion:
        raise BuildError(f"the version must look like 1.2.0, got {version!r}") from None
    declarations = _load(source)
    specs = [declaration.spec for declaration in declarations]
    members = members_of(declarations)
    for spec in specs:
        if not {*spec.dtypes} & {*dtypes}:
            raise BuildError(f"{spec.name} takes {list(spec.dtypes)}, and none of {list(dtypes)}")
    cache, variants = open_cache(), [t for t in targets.all_targets() if cuda or t != "cuda"]
    try:
        library = build_library(members, cache, variants=variants, dtypes=dtypes)
        tuned = [request for member in members for request in tuned_requests(member, variants)]
        special = build_special([*tuned, *wide_requests(members, library.manifest)], cache)
    finally:
        cache.tidy()

    with tempfile.TemporaryDirectory() as temporary:
        package = Path(temporary, name)
        package.mkdir()
        from_torch = _link(library, members, package, cache)
        link_special(special, package)
        (package / "py.typed").touch()
        (package / "__init__.py").write_text(
            template("package.py.in").substitute(
                names=[spec.family or spec.key for spec in specs],
                signatures="\n".join(map(_typed_signature, specs)),
                format_version=FORMAT_VERSION,
                version=VERSION,
            )
        )
        return write_wheel(package, normalized, from_torch, folder)


def _link(
    library: Library, declarations: list[Declaration], package: Path, cache: Cache
) -> set[str]:
    """Kernels with extern stages get libraries of their own. Returns what those need of torch's."""
    groups: dict[tuple[str, bool], list[KernelId]] = {}
    for kernel, (index, _) in library.manifest.kernels.items():
        if library.kernels[index].facts["stages"]:
            groups.setdefault((kernel.operator, kernel.target == "cuda"), []).append(kernel)
    portable = library.part(lambda kernel: not any(kernel in group for group in groups.values()))
    kept = portable.manifest
    portable.manifest = replace(library.manifest, kernels=kept.kernels, tables=kept.tables)

    by_key = {declaration.spec.key: declaration for declaration in declarations}
    records, from_torch = [], set()
    for (key, cuda), kernels in groups.items():
        try:
            code = ExternCode(by_key[key], cuda)
        except Refusal as refusal:
            print(f"warning: {key}: {refusal}", file=sys.stderr)
            portable.manifest.refusals |= dict.fromkeys(kernels, str(refusal))
            continue
        file = f"extern_{key}_{'cuda' if cuda else 'cpu'}{SHARED_SUFFIX}"
        code.link(library.part(kernels.__contains__), package / file, cache, relocatable=True)
        from_torch |= {path.name for path in code.installed}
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
    return from_torch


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
