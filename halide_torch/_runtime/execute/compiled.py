"""Kernels that are compiled when first called. Importing this imports Halide."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from ..._compiler.build import first_use
from ..._compiler.build.kernels import KernelRequest
from ..._compiler.errors import Refusal
from ..._compiler.frontend.declaration import Declaration
from ..._spec.operators import KernelId, Layout, Saved, last_derivative, unless_usual
from ..._spec.sizes import Measures, Specialties, Specialty
from .kernels import Kernel, open_library


def specialties_for(declaration: Declaration) -> Specialties:
    outputs = declaration.spec.derivative(declaration.spec.own_batch).outputs
    return Specialties({dims[0] for output in outputs if (dims := output.dims)})


def worth_compiling(
    declaration: Declaration, specialties: Specialties, call: Measures
) -> list[Specialty]:
    return (
        specialties.of(call)
        if declaration.is_free_form
        else specialties.of(call._replace(ints={}))[:1]
    )


def layout_for(
    declaration: Declaration,
    specialty: Specialty,
    wanted: KernelId,
    saved: tuple[Saved, ...],
    layout: Layout,
) -> Layout:
    """Copying a small tensor takes less than compiling for it. Only a fixed row can be packed."""
    if not (layout and declaration.is_free_form and specialty.is_sized):
        return ()
    spec = declaration.spec.saving(saved).derivative(wanted.path)
    free = {symbol for symbol, least, most in specialty.size_class if least < most}
    pairs = zip(layout, (*spec.tensors, *spec.outputs), strict=True)
    layout = tuple(
        each._replace(packed=each.packed and (argument.dims or ())[each.order[-1]] not in free)
        for each, argument in pairs
    )
    return unless_usual(layout, len(spec.tensors))


class CompiledKernels:
    fuses_gradients = True

    def __init__(self, declaration: Declaration) -> None:
        self.saved: tuple[Saved, ...] = ()
        self._refusals: dict[KernelId, str] = {}
        self._checked = False
        self.restart(declaration)

    def restart(self, declaration: Declaration) -> None:
        """With another schedule."""
        self.declaration, self._specialties = declaration, specialties_for(declaration)
        self._kernels: dict[Hashable, Kernel] = {}
        self._savers: dict[Hashable, CompiledKernels | None] = {}

    def saving(self, wanted: KernelId, call: Measures, mask: int) -> "CompiledKernels | None":
        declaration = self.declaration
        is_derived = declaration.is_free_form and declaration.spec.gradient == "derived"
        if not is_derived or declaration.spec.pointwise:
            return None
        if not self._specialties.of(call)[0].is_sized:
            return None
        if (key := (wanted, mask)) not in self._savers:
            saved = first_use.saved_by(declaration, wanted, mask, call.sizes)
            alike = (each for each in self._savers.values() if each and each.saved == saved)
            self._savers[key] = (next(alike, None) or self._with_saved(saved)) if saved else None
        return self._savers[key]

    def _with_saved(self, saved: tuple[Saved, ...]) -> "CompiledKernels":
        other = CompiledKernels(self.declaration)
        other.saved, other._specialties, other._checked = saved, self._specialties, self._checked
        return other

    def masks(self, wanted: KernelId, call: Measures) -> list[int]:
        return [wanted.path[last_derivative(wanted.path)]]

    def batches(self, wanted: KernelId) -> bool:
        return self.declaration.is_free_form

    def takes_halves(self, wanted: KernelId, call: Measures) -> bool:
        return self.declaration.is_free_form and not self.declaration.sources

    def find(self, wanted: KernelId, call: Measures, layout: Layout) -> Kernel:
        kernels = []
        for specialty in worth_compiling(self.declaration, self._specialties, call):
            key = (
                wanted,
                specialty,
                layout_for(self.declaration, specialty, wanted, self.saved, layout),
            )
            if key not in self._kernels:
                self._kernels[key] = self._build(*key, call.sizes)
            kernels.append(self._kernels[key])
        return kernels[0]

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
        autoscheduled = autoscheduled and not (specialty.wide or specialty.deterministic)
        specialty = Specialty() if autoscheduled else specialty
        request = KernelRequest(declaration, wanted, *specialty, layout, saved=self.saved)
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
        return kernel._replace(layout=layout, fixed=tuple(name for name, _ in specialty.constants))
