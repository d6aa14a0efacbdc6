// A CUDA driver that records launches and runs nothing.
#include <deque>
#include <utility>
#include <vector>

#include "doubles.h"

namespace {
constexpr int kSuccess = 0, kInvalidContext = 201, kLaunchFailed = 719;
std::vector<void*> contexts;
std::deque<Launch> launches;
bool failing = false;

template <typename Value>
int answer(Value* result, Value value) {
  *result = value;
  return kSuccess;
}
}  // namespace

extern "C" {

bool take_launch(Launch* oldest) {
  if (launches.empty()) return false;
  *oldest = launches.front();
  launches.pop_front();
  return true;
}

void* current_context() { return contexts.empty() ? nullptr : contexts.back(); }
void fail_next_launch() { failing = true; }

int cuGetErrorName(int, const char** name) { return answer(name, "CUDA_ERROR_UNKNOWN"); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }
int cuDeviceGetAttribute(int* value, int, int) { return answer(value, 8); }
int cuModuleGetFunction(void** function, void* module, const char*) {
  return answer(function, module);
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return answer(context, primary_context_of(device));
}

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

// A module, and each of its functions, is known by the context that loaded it.
int cuModuleLoadDataEx(void** module, const void*, unsigned, int*, void**) {
  return contexts.empty() ? kInvalidContext : answer(module, current_context());
}

int cuLaunchKernel(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   unsigned, void* stream, void**, void**) {
  if (function != current_context()) return kInvalidContext;
  if (std::exchange(failing, false)) return kLaunchFailed;
  launches.push_back({current_context(), stream});
  return kSuccess;
}
}
