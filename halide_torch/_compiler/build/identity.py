"""Says what an operator computes as a digest, which names its op in exported programs."""

import functools
import hashlib
import json
import uuid
from collections.abc import Sequence

from ..binding import targets
from ..frontend.declaration import Declaration
from ..frontend.generators.running import prepare_to_read
from ..frontend.reading import as_written, essence
from ..ir.printer import program_text
from .isolation import run_isolated


def identity_of(declaration: Declaration) -> tuple[str, set[str]]:
    """The digest, and the hidden inputs that its random numbers need. It runs generate().

    Exported programs hold the digest, so it must be the same in every release and on every machine.
    It is empty if generate() fails, which building a kernel will report.
    """
    spec, texts, keys = declaration.spec.public, list[str | None](), set[str]()
    plain = declaration.with_identity("", ())
    dtypes = sorted({"float64" if dtype == "float64" else "float32" for dtype in spec.dtypes})
    for backward in (False, True)[: 1 + bool(declaration.backward)]:
        # A formula may depend on its precision and on its device.
        for dtype, variant in ((dtypes[0], "baseline"), (dtypes[-1], "cuda")):
            target = targets.halide_target(variant, "x86-64-linux")
            try:
                formula = as_written(plain, backward, dtype, target, 1)
            except Exception:  # It may be written for one of them alone.
                texts.append(None)
            else:
                texts.append(program_text(essence(declaration, formula.program)))
                keys |= formula.keys
    arguments = [[a.name, a.dims, a.dtype, a.batched] for a in (*spec.inputs, *spec.outputs)]
    facts = [spec.key, arguments, spec.dtypes, spec.gradient, spec.strided, spec.autocast]
    facts += [spec.preserves_format, texts]
    facts += [
        hashlib.sha256(b"".join(s.read_bytes().split())).hexdigest() for s in declaration.sources
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16] * any(texts), keys


def identified(
    declarations: Sequence[Declaration], seconds: float | None = None
) -> list[Declaration]:
    """With their digests and their hidden inputs. One that cannot be read matches no other."""
    prepare_to_read()
    declarations = [declaration.traced() for declaration in declarations]
    jobs = [functools.partial(identity_of, declaration) for declaration in declarations]
    outcomes = dict(run_isolated(jobs, time_limit=seconds))
    found = (outcomes[index] for index in range(len(jobs)))
    return [
        declaration.with_identity(*each)
        if isinstance(each, tuple) and each[0]
        else declaration.with_identity(f"unread_{uuid.uuid4().hex[:16]}", ())
        for declaration, each in zip(declarations, found, strict=True)
    ]
