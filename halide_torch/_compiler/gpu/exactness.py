"""Says in each stage what C++ would otherwise get wrong: widths and masks."""

from ..ir.expr import INDEX, Expr, apply, bits, cast, conjuncts, const, is_float, node, select, walk
from ..ir.intervals import Span
from ..ir.program import Stage
from ..ir.widths import Widths

_FARTHEST = 2**31 - 2
_ON_32_BITS = ("reinterpret", "popcount", "count_leading_zeros", "count_trailing_zeros")


def with_widths(stage: Stage, widths: Widths) -> Stage:
    """The indices that need 64 bits get that type."""
    stage, wide = widths.of_stage(stage)
    if not wide:
        return stage
    done: dict[Expr, Expr] = {}  # A wide node's is an int64.

    def narrow(e: Expr) -> Expr:
        return cast(e.type, done[e])

    def index(e: Expr) -> Expr:
        return cast(INDEX, apply("clamp", done[e], -_FARTHEST, _FARTHEST)) if e in wide else done[e]

    for e in walk(stage.expressions()):
        if e.op in ("load", "self", "loop"):
            done[e] = e.with_args(map(index, e.args))
        elif e.op == "const":
            done[e] = const(e.detail, "int64") if e in wide else e
        elif e.op in (*_ON_32_BITS, "fold", "prefix") or not any(x in wide for x in (e, *e.args)):
            done[e] = e.with_args(map(narrow, e.args))
        else:
            types = {x.type for x in (e, *e.args) if x in wide} if e.op != "cast" else set()
            args = tuple(cast("int64", done[a]) if a.type in types else done[a] for a in e.args)
            type_ = (
                "int64"
                if e.type != "handle" and bits(e.type) == 32 and not is_float(e.type)
                else e.type
            )
            value = node(e.op, type_, args, e.detail)
            done[e] = value if e in wide else cast(e.type, value)
    place = stage.update.place if stage.update else ()
    return stage.map(lambda e: index(e) if e in place else narrow(e))


def _unmasked(e: Expr) -> Expr:
    if e.op not in ("scale", "meet"):
        return e
    a, b = e.args
    counts = ~a.equals(0) if e.op == "scale" else ~a.equals(0) & ~b.equals(0)
    return select(counts, a * b, 0)


def without_masks(stage: Stage) -> Stage:
    """A masked product becomes a choice, and a read loses a clamp that only keeps it safe."""

    def change(e: Expr) -> Expr:
        if e.op != "select" or e.args[1].op != "load":
            return _unmasked(e)
        facts, read = set(conjuncts(e.args[0])), e.args[1]
        index = (
            i.args[0]
            if i.op == "clamp"
            and not i.data
            and facts >= set(conjuncts(Span(*i.args[1:]).holds(i.args[0])))
            else i
            for i in read.args
        )
        return e.with_args((e.args[0], read.with_args(index), e.args[2]))

    return stage.transform(change)
