"""What `ht.tune` found, as a JSON file."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .._version import VERSION
from .operators import DerivativePath, KernelId
from .sizes import Constants, SizeClass, resemble

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TunedSchedule:
    formula: str
    device: str  # "cpu" or "cuda".
    dtype: str
    size_class: SizeClass
    passes: dict[DerivativePath, dict[str, str]]  # Each with the decisions that it changes.
    constants: Constants = ()

    def covers(self, kernel: KernelId) -> bool:
        return (self.device == "cuda", self.dtype) == (kernel.target == "cuda", kernel.dtype)

    def answers(self, path: DerivativePath, size_class: SizeClass) -> dict[str, str]:
        """What was measured says little about sizes that are far from its own."""
        return self.passes.get(path, {}) if resemble(size_class, self.size_class) else {}


def read_schedules(path: Path) -> list[TunedSchedule]:
    """Raises ValueError unless it is a schedule file that this release can read."""
    try:
        data = json.loads(path.read_bytes())
        if (version := data["format"]) > FORMAT_VERSION:
            raise NotImplementedError
        return [
            TunedSchedule(
                formula=str(entry["formula"]),
                device=str(entry["device"]),
                dtype=str(entry["dtype"]),
                size_class=tuple((str(s), int(a), int(b)) for s, a, b in entry["size_class"]),
                passes={
                    tuple(map(int, each["path"])): {k: str(v) for k, v in each["answers"].items()}
                    for each in entry["passes"]
                },
                constants=tuple((str(name), int(v)) for name, v in entry.get("constants", ())),
            )
            for entry in data["schedules"]
        ]
    except NotImplementedError:
        raise ValueError(
            f"{path} has format version {version}, but halide-torch {VERSION} reads up to version "
            f"{FORMAT_VERSION}; upgrade halide-torch"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a schedule file from ht.tune ({error!r})") from None


def write_schedules(path: Path, new: TunedSchedule, earlier: Iterable[TunedSchedule]) -> None:
    """The earlier ones stay, if they are for other formulas, devices or dtypes."""
    latest = {(each.formula, each.device, each.dtype): each for each in (*earlier, new)}
    entries = [
        dataclasses.asdict(each)
        | {"passes": [{"path": p, "answers": answers} for p, answers in each.passes.items()]}
        for each in latest.values()
    ]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, path.name)
        whole.write_text(json.dumps({"format": FORMAT_VERSION, "schedules": entries}) + "\n")
        os.replace(whole, path)
