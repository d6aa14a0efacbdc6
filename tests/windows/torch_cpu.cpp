// As much of torch as a kernel's call needs: an allocator and a parallel loop.
#include <cstdlib>

#include "doubles.h"
#include "torch_abi.h"

using halide_torch::ParallelBody;
using halide_torch::TensorHandle;

namespace {
int made = 0, deleted = 0, loops = 0;
}

extern "C" {

int tensors_made() { return made; }
int tensors_alive() { return made - deleted; }
int parallel_loops() { return loops; }

// Exported under the name of every function that the launcher looks up and this file lacks.
void not_doubled() { std::abort(); }

int32_t aoti_torch_device_type_cuda() { return 1; }
int32_t aoti_torch_dtype_uint8() { return 0; }

// A tensor is its own bytes.
int32_t aoti_torch_empty_strided(int64_t, const int64_t* sizes, const int64_t*, int32_t, int32_t,
                                 int32_t, TensorHandle* tensor) {
  ++made;
  *tensor = static_cast<TensorHandle>(std::malloc(sizes[0]));
  return 0;
}

int32_t torch_get_mutable_data_ptr(TensorHandle tensor, void** data) {
  *data = tensor;
  return 0;
}

int32_t aoti_torch_delete_tensor_object(TensorHandle tensor) {
  ++deleted;
  std::free(tensor);
  return 0;
}

int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t, ParallelBody body, void* closure) {
  ++loops;
  body(begin, end, closure);
  return 0;
}
}
