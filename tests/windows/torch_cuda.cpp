// Torch's current streams.
#include "doubles.h"

namespace {
void* streams[2];
}

extern "C" {

void set_current_stream(int device, void* stream) { streams[device] = stream; }

int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  *stream = streams[device];
  return 0;
}
}
