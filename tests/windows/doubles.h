// What the doubles of the CUDA driver and of torch tell the program that checks the handoff.
#pragma once

#include <cstdint>

struct Launch {
  void* context;  // Current on the launching thread.
  void* stream;
};

inline void* primary_context_of(int device) {
  return reinterpret_cast<void*>(uintptr_t{0xc000} + device);
}

extern "C" {
// nvcuda.dll
bool take_launch(Launch* oldest);
void* current_context();
void fail_next_launch();

// torch_cuda.dll
void set_current_stream(int device, void* stream);

// torch_cpu.dll
int tensors_made();
int tensors_alive();
int parallel_loops();
}
