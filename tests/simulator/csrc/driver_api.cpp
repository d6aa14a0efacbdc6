// The entry points of libcuda.so.1. Limits and statuses follow NVIDIA's documentation.
#include <unistd.h>

#include <cstring>

#include "harness.h"

namespace simulator {
namespace {

constexpr int kComputeCapabilityMajor = 75, kComputeCapabilityMinor = 76;
constexpr uint64_t kTorchBlockAlignment = 512;

struct LoadedModule;

struct LoadedKernel {
  const LoadedModule* module;
  const ptx::Function* function;
};

struct LoadedModule {
  Context* context;
  std::string text;
  ptx::Module program;
  std::map<std::string, LoadedKernel> kernels;
};

void check_limits(const ptx::Launch& launch) {
  const auto& [grid, block, shared_bytes, arguments, order, sampled] = launch;
  const uint64_t threads = uint64_t{block[0]} * block[1] * block[2];
  const bool fits = grid[0] && grid[1] && grid[2] && grid[0] <= INT32_MAX && grid[1] <= 65535 &&
                    grid[2] <= 65535 && threads && threads <= 1024 && block[2] <= 64 &&
                    shared_bytes <= 48 * 1024;
  if (!fits) throw Error(kInvalidValue, "the grid, block or shared memory is out of range");
}

std::vector<uint64_t> copy_arguments(const ptx::Function& kernel, void** given, Machine& machine) {
  std::vector<uint64_t> arguments(kernel.parameters.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    std::memcpy(&arguments[i], given[i], kernel.parameters[i].bytes);
    // Torch aligns every storage, so rounding down takes a small offset away.
    if (harness().sabotage == Sabotage::kDroppedOffset &&
        machine.is_device_memory(reinterpret_cast<void*>(arguments[i]))) {
      arguments[i] -= arguments[i] % kTorchBlockAlignment;
    }
  }
  return arguments;
}

}  // namespace

SIMULATOR_EXPORT Status cuGetErrorName(Status status, const char** name) {
  *name = name_of(status);
  return kSuccess;
}

SIMULATOR_EXPORT Status cuDeviceGet(int* device, int index) {
  return serve(__func__,
               [&](Machine& machine) { *device = machine.primary_context(index).device; });
}

SIMULATOR_EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  return serve(__func__, [&](Machine& machine) {
    if (attribute != kComputeCapabilityMajor && attribute != kComputeCapabilityMinor) {
      throw Error(kNotSupported, "attribute " + std::to_string(attribute) + " is not simulated");
    }
    *value = machine.compute_capability.at(device)[attribute == kComputeCapabilityMinor];
  });
}

SIMULATOR_EXPORT Status cuDevicePrimaryCtxRetain(Context** context, int device) {
  return serve(__func__, [&](Machine& machine) {
    *context = harness().sabotage == Sabotage::kOwnContext ? &machine.create_context(device)
                                                           : &machine.primary_context(device);
  });
}

SIMULATOR_EXPORT Status cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  return serve(__func__, [&](Machine&) { *flags = 0, *active = 1; });
}

SIMULATOR_EXPORT Status cuCtxCreate_v2(Context** context, unsigned, int device) {
  return serve(__func__, [&](Machine& machine) {
    this_thread().contexts.push_back(*context = &machine.create_context(device));
  });
}

SIMULATOR_EXPORT Status cuCtxGetCurrent(Context** context) {
  return serve(__func__, [&](Machine& machine) {
    *context = this_thread().contexts.empty() ? nullptr : &machine.current_context();
  });
}

SIMULATOR_EXPORT Status cuCtxPushCurrent_v2(Context* context) {
  return serve(__func__, [&](Machine&) {
    if (!context) throw Error(kInvalidContext, "the context is null");
    this_thread().contexts.push_back(context);
  });
}

SIMULATOR_EXPORT Status cuCtxPopCurrent_v2(Context** context) {
  return serve(__func__, [&](Machine& machine) {
    Context& popped = machine.current_context();
    if (context) *context = &popped;
    this_thread().contexts.pop_back();
  });
}

SIMULATOR_EXPORT Status cuModuleLoadDataEx(void** module, const char* text, unsigned, int*,
                                           void**) {
  return serve(__func__, [&](Machine& machine) {
    *module = new LoadedModule{&machine.current_context(), text, ptx::parse(text), {}};
  });
}

SIMULATOR_EXPORT Status cuModuleGetFunction(void** kernel, void* handle, const char* name) {
  return serve(__func__, [&](Machine&) {
    auto* module = static_cast<LoadedModule*>(handle);
    const auto function = module->program.functions.find(name);
    if (function == module->program.functions.end()) throw Error(kNotFound, "no such kernel");
    *kernel = &(module->kernels[name] = {module, &function->second});
  });
}

SIMULATOR_EXPORT Status cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y,
                                       unsigned grid_z, unsigned block_x, unsigned block_y,
                                       unsigned block_z, unsigned shared_bytes,
                                       Stream* given_stream, void** arguments, void**) {
  return serve(__func__, [&](Machine& machine) {
    const LoadedKernel kernel = *static_cast<LoadedKernel*>(handle);
    if (harness().sabotage == Sabotage::kNullStream) given_stream = nullptr;
    Context& context = machine.current_context();
    Stream& stream = machine.stream(given_stream, context);
    if (kernel.module->context != &context || stream.context != &context) {
      throw Error(kInvalidHandle, "the kernel or the stream belongs to another context");
    }
    const ptx::Launch launch{{grid_x, grid_y, grid_z},
                             {block_x, block_y, block_z},
                             shared_bytes + kernel.function->shared_bytes,
                             copy_arguments(*kernel.function, arguments, machine),
                             harness().thread_order,
                             harness().sampling};
    check_limits(launch);

    const auto record = std::make_shared<LaunchRecord>(LaunchRecord{kernel.function->name,
                                                                    kernel.module->text.c_str(),
                                                                    &context,
                                                                    given_stream,
                                                                    gettid(),
                                                                    launch,
                                                                    {}});
    if (harness().recording) harness().launches.push_back(record);
    stream.enqueue([&machine, kernel, record] {
      try {
        record->traffic = ptx::execute(kernel.module->program, *kernel.function, record->launch,
                                       record->context->memory());
      } catch (const Error& fault) {
        if (!machine.pending_fault) machine.pending_fault = fault;
      }
    });
  });
}

}  // namespace simulator
