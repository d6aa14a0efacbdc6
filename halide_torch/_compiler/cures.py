"""What to do about the errors that a generator gets from Halide or from Python."""

import re

_CURES = {
    "refers to reduction variables from multiple reduction domains": (
        "A sum inside an update uses that update's RDom too. Compute the sum in a Func of its own, "
        "over Vars; or give one RDom both loops, and update with +=."
    ),
    "accessed in an unbounded way|Signed integer overflow occurred": (
        "Look for an index from data that has no bound. Clamp it, as in "
        "a[hl.i32(hl.clamp(ids[x], 0, a.width() - 1))]. Halide's dimension 0 is torch's last."
    ),
    r"halide\.Expr .* cannot be converted to a bool": (
        "`if`, min and max cannot test a value, which differs from element to element. Use "
        "hl.select(condition, a, b), hl.min or hl.max."
    ),
    r"must be Tensor, not halide\.": (
        "In a generator, use Halide's functions, such as hl.exp, and those of ht.math. An operator "
        "that is a plain function takes torch's."
    ),
    "Reduction domain referenced in pure function definition": (
        "Reduce over the RDom, as in hl.sum(a[r.x]); or define the Func first, and then update it."
    ),
}


def with_cure(message: str) -> str:
    cures = (cure for symptom, cure in _CURES.items() if re.search(symptom, message, re.DOTALL))
    return "\n".join([message, *cures])
