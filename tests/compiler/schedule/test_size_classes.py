"""Compiling comes to an end, however the sizes vary."""

from hypothesis import given
from hypothesis import strategies as st

from halide_torch._spec.sizes import ANY, Measures, SizeClasses, Specialties, belongs


def test_sizes_that_keep_changing_share_a_few_kernels():
    classes, calls = SizeClasses(), [{"N": 8, "T": t, "D": 768} for t in range(1, 3000)]
    found = [classes.of(sizes) for sizes in calls]
    assert all(map(belongs, calls, found))
    assert len(set(found)) <= 3
    assert found[-1] == (("N", 8, 8), ("T", 1, ANY), ("D", 768, 768))


@given(st.lists(st.tuples(*[st.sampled_from([1, 3, 64, 100, 768, 5000])] * 3), max_size=30))
def test_at_most_three_calls_need_a_new_kernel(shapes):
    specialties, built, stalls = Specialties({"N"}), set(), 0
    for shape in shapes:
        call = Measures(dict(zip("NTD", shape, strict=True)), {"flag": True})
        own, *others = specialties.of(call)
        assert own.covers(call)
        stalls += not built >= {own, *others}
        built |= {own, *others}
    assert stalls <= 3


def test_a_far_width_gets_a_kernel_of_its_own():
    classes = SizeClasses({"N"})
    found = [classes.of({"N": n, "D": d}) for n, d in ((900, 2048), (800, 1500), (50_000, 64))]
    assert found[1:] == [(("N", 1, ANY), ("D", 1, ANY)), (("N", 1, ANY), ("D", 64, 64))]
    assert classes.of({"N": 70_000, "D": 64}) == found[2]


def test_the_first_large_sizes_stay_exact():
    classes, first = SizeClasses(), {"H": 600, "W": 800}
    for sizes in (first, {"H": 200, "W": 200}, {"H": 700, "W": 900}, {"H": 900, "W": 700}):
        classes.of(sizes)
    assert classes.of(first) == (("H", 600, 600), ("W", 800, 800))


def test_an_int_that_keeps_changing_is_not_compiled_in():
    specialties = Specialties()
    calls = [Measures({"N": 10**6}, {"side": 3, "seed": seed}) for seed in range(100)]
    found = [specialties.of(call)[0] for call in calls]
    assert all(specialty.covers(call) for specialty, call in zip(found, calls, strict=True))
    assert len(set(found)) <= 7
    assert found[-1].constants == (("side", 3),)
