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
        return specialties.of(call._replace(ints={})), ()
    specialty = specialties.of(call)
    return specialty, layout if any(least for _, least, _ in specialty.size_class) else ()


class CompiledKernels:
    fuses_gradients = True

    def __init__(self, declaration: Declaration) -> None:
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
        autoscheduled = declaration.autoscheduler(wanted.target) and not wanted.path
        autoscheduled = autoscheduled and not specialty.wide
        size_class, constants, wide = Specialty() if autoscheduled else specialty
        request = KernelRequest(declaration, wanted, size_class, constants, wide, layout)
        try:
            library = first_use.build_shared_library(request)
        except Refusal as refusal:
            self._refusals[wanted] = str(refusal)
            raise
        (kernel,) = open_library(library).kernels.values()
        if autoscheduled:
            request = replace(request, autoschedule_for=sizes)
            if tuned := first_use.build_autoscheduled_library(request, library):
                return open_library(tuned).kernels[wanted]._replace(fallback=kernel)
        return kernel._replace(layout=layout, fixed=tuple(name for name, _ in constants))
