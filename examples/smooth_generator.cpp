// An ordinary Halide generator. docs/cpp.md makes it an operator.
#include "Halide.h"

namespace {

using namespace Halide;

class Smooth : public Halide::Generator<Smooth> {
 public:
  GeneratorParam<int> radius{"radius", 1};
  Input<Buffer<void, 2>> input{"input"};
  Output<Buffer<void, 2>> output{"output"};

  void generate() {
    const int reach = radius, side = 2 * reach + 1;
    const RDom r(-reach, side, -reach, side);
    output(x, y) = sum(input(x + r.x, y + r.y)) / (side * side);
  }

  void schedule() {
    Var column, row;
    if (get_target().has_gpu_feature()) {
      output.gpu_tile(x, y, column, row, 32, 8, TailStrategy::GuardWithIf);
    } else {
      output.parallel(y).vectorize(x, natural_vector_size(input.type()), TailStrategy::GuardWithIf);
    }
  }

 private:
  Var x, y;
};

}  // namespace

HALIDE_REGISTER_GENERATOR(Smooth, smooth)
