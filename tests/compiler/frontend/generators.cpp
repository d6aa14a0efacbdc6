// For test_cpp_generators.py. They share a file, since each file takes seconds to compile.
#include "Halide.h"

using namespace Halide;

namespace {

Var x, y, lane;

struct Box : Generator<Box> {
  GeneratorParam<int> radius{"radius", 5};
  Input<Buffer<void, 2>> input{"input"};
  Input<float> gain{"gain"};
  Output<Buffer<>> output{"output"};

  void generate() {
    const RDom r(0, 2 * radius + 1);
    output(x, y) = sum(input(x + r, y)) * gain;
  }

  void schedule() {
    if (get_target().has_gpu_feature()) {
      output.gpu_tile(x, lane, 32, TailStrategy::GuardWithIf);
    } else {
      output.parallel(y).vectorize(x, 4, TailStrategy::GuardWithIf);
    }
  }
};

struct Edges : Generator<Edges> {
  Input<Buffer<float, 3>> input{"input"};
  Input<int> scale{"scale", 1, 0, 10};
  Output<Buffer<float, 2>> output{"output"};

  void generate() {
    Func grey, difference;
    grey(x, y) = input(x, y, 0) + input(x, y, 1);
    difference(x, y) = (grey(x, y + 1) - grey(x - 2, y)) * scale;
    output = difference;
    input.dim(2).set_bounds(0, 2);
    add_requirement(scale != 7);
    grey.compute_at(difference, y);
    difference.vectorize(x, 8);
  }
};

struct Product : Generator<Product> {
  Input<Buffer<void, 1>> a{"a"}, b{"b"};
  Output<Buffer<void, 1>> out{"out"};

  void generate() { out(x) = a(x) * b(x); }
};

struct ProductGradients : Generator<ProductGradients> {
  Input<Buffer<void, 1>> a{"a"}, b{"b"}, d_out{"d_out"};
  Output<Buffer<void, 1>> d_a{"d_a"}, d_b{"d_b"};

  void generate() {
    Func product;
    product(x) = a(x) * b(x);
    const Derivative derivative = propagate_adjoints(product, d_out, {{0, a.width()}});
    d_a(x) = derivative(a)(x);
    d_b(x) = derivative(b)(x);
  }
};

}  // namespace

HALIDE_REGISTER_GENERATOR(Box, box)
HALIDE_REGISTER_GENERATOR(Edges, edges)
HALIDE_REGISTER_GENERATOR(Product, product)
HALIDE_REGISTER_GENERATOR(ProductGradients, product_grad)
