// Calls Halide's Windows libraries through the real launcher. `python -m tools.windows` runs it.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "doubles.h"
#include "pointwise.h"

#define CHECK(condition)                                        \
  if (!(condition)) {                                           \
    std::printf("line %d: not so: %s\n", __LINE__, #condition); \
    std::exit(1);                                               \
  }

namespace {

using namespace halide_torch;

constexpr int kLength = 100'000;
std::vector<float> input(kLength), output(kLength);

Kernel find_kernel(const std::string& prefix) {
  static const std::vector<Kernel> kernels = Kernel::load(*halide_torch_library());
  for (size_t i = 0; i < kernels.size(); ++i) {
    const std::string name = halide_torch_library()->kernels[i].metadata()->name;
    if (name.rfind(prefix, 0) == 0) return kernels[i];
  }
  throw KernelError("no kernel is named " + prefix);
}

std::string variant(int device) { return device == kCpu ? "baseline" : "cuda"; }

void square(int device) {
  PointwiseCall call;
  call.shape = {1, {kLength}};
  call.inputs = call.outputs = 1;
  call.operands[0] = {reinterpret_cast<char*>(input.data()), 0, {1}};
  call.operands[1] = {reinterpret_cast<char*>(output.data()), 0, {1}};
  run_pointwise(find_kernel("square_float32_" + variant(device)), call, device);
}

void steps(int device) {
  const Kernel kernel = find_kernel("steps_float32_" + variant(device));
  halide_dimension_t whole(0, kLength, 1), shorter(0, kLength - 1, 1);
  halide_buffer_t x = kernel.wrap(0, input.data(), &whole, device);
  halide_buffer_t out = kernel.wrap(1, output.data(), &shorter, device);
  void* arguments[] = {&x, &out};
  kernel.run(arguments, device);
}

void check_cpu() {
  for (int i = 0; i < kLength; ++i) input[i] = i % 1000;
  square(kCpu);
  for (int i = 0; i < kLength; ++i) CHECK(output[i] == input[i] * input[i]);
  input = output;
  steps(kCpu);
  for (int i = 0; i < kLength - 1; ++i) CHECK(output[i] == (i + 1) % 1000 - i % 1000);
  CHECK(parallel_loops() > 0);
  std::puts("  CPU values are right, on torch's threads");
}

void check_launches(void (*call)(int), int count, int device, void* stream) {
  set_current_stream(device, stream);
  call(device);
  Launch launch;
  for (; take_launch(&launch); --count) {
    CHECK(launch.context == primary_context_of(device));
    CHECK(launch.stream == stream);
  }
  CHECK(count == 0);
  CHECK(current_context() == nullptr);
}

void check_cuda() {
  char streams[3];
  for (const int device : {1, 0}) {
    for (char& stream : streams) {
      check_launches(square, 1, device, &stream);
      check_launches(steps, 2, device, &stream);
    }
  }
  std::puts("  every launch had the caller's context and stream");
  CHECK(tensors_made() == 6 && tensors_alive() == 0);
  std::puts("  intermediates came from torch's allocator, and went back");
}

void check_failure() {
  std::string message;
  fail_next_launch();
  try {
    steps(0);
  } catch (const KernelError& error) {
    message = error.what();
  }
  CHECK(message.find("CUDA_ERROR_LAUNCH_FAILED") != std::string::npos);
  CHECK(tensors_alive() == 0);
  check_launches(steps, 2, 0, &message);
  std::puts("  a failed launch raised, and the next one worked");
}

}  // namespace

int main() try {
  check_cpu();
  check_cuda();
  check_failure();
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
