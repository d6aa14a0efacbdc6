"""Kernels that are compiled when first called. Importing this imports Halide."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from ..._compiler.build import first_use
from ..._compiler.build.kernels import KernelRequest
from ..._compiler.errors import Refusal
from ..._compiler.frontend.declaration import Declaration
from ..._spec.operators import KernelId, Layout, last_derivative
from ..._spec.sizes import Measures, Specialties, Specialty
from .kernels import Kernel, open_library


def specialized(
    declaration: Declaration, specialties: Specialties, call: Measures, layout: Layout
) -> tuple[Specialty, Layout]:
    """What is worth compiling for. Copying a small tensor takes less than compiling for it."""
    if not declaration.is_free_form:
        return specialties.of(Measures(call.sizes)), ()
    specialty = specialties.of(call)
    return specialty, layout if any(least for _, least, _ in specialty.size_class) else ()


class CompiledKernels:
    fuses_gradients = True

    def __init__(self, declaration: Declaration) -> None:
        self._first: tuple[str, str] | None = None  # A dtype, and the formula for it.
        self._refusals: dict[KernelId, str] = {}
        self._checked = False
        self.restart(declaration)

    def restart(self, declaration: Declaration) -> None:
        """With another schedule."""
        self.declaration, self._specialties = declaration, Specialties()
        self._kernels: dict[Hashable, Kernel] = {}

    def masks(self, wanted: KernelId, call: Measures) -> list[int]:
        return [wanted.path[last_derivative(wanted.path)]]

    def batches(self, wanted: KernelId) -> bool:
        return self.declaration.is_free_form

    def find(self, wanted: KernelId, call: Measures, layout: Layout) -> Kernel:
        key = wanted, *specialized(self.declaration, self._specialties, call, layout)
        if key not in self._kernels:
            self._kernels[key] = self._build(*key, call.sizes)
        return self._kernels[key]

    def _build(
        self, wanted: KernelId, specialty: Specialty, layout: Layout, sizes: Mapping[str, int]
    ) -> Kernel:
        if wanted in self._refusals:
            raise Refusal(self._refusals[wanted])
        declaration = self.declaration
        if not self._checked:
            self._checked = True
            first_use.current_schedules(declaration)
        autoscheduled = not wanted.path and declaration.autoscheduler(wanted.target)
        size_class, constants = Specialty() if autoscheduled else specialty
        request = KernelRequest(declaration, wanted, size_class, constants, layout)
        dtype = self._first[0] if self._first else wanted.dtype
        try:
            library, formula = first_use.build_shared_library(request, dtype)
        except Refusal as refusal:
            self._refusals[wanted] = str(refusal)
            raise
        # generate() runs anew for each kernel, and a gradient must be that of the forward pass.
        self._first = self._first or (dtype, formula)
        if self._first[0] == dtype and formula != self._first[1]:
            raise RuntimeError(
                f"{declaration.spec.name}: what generate() computes has changed since the "
                "operator's first use; define the operator again"
            )
        (kernel,) = open_library(library).kernels.values()
        if autoscheduled:
            request = replace(request, autoschedule_for=sizes)
            if tuned := first_use.build_autoscheduled_library(request, library):
                return open_library(tuned).kernels[wanted]._replace(fallback=kernel)
        return kernel._replace(layout=layout, fixed=tuple(name for name, _ in constants))
