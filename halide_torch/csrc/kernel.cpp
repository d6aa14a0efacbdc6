#include "kernel.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cuda_handoff.h"
#include "platform.h"

namespace halide_torch {
namespace {

// Halide's default error handler aborts, and an exception may not cross its frames. So the
// handler records the message here, the pipeline returns, and Kernel::run throws.
struct ErrorLog {
  std::mutex mutex;
  std::string first_message;
};

thread_local ErrorLog* current_log = nullptr;

class LogScope {
 public:
  explicit LogScope(ErrorLog* log) : previous_(current_log) { current_log = log; }
  ~LogScope() { current_log = previous_; }

 private:
  ErrorLog* previous_;
};

void record_error(void*, const char* message) {
  if (!current_log) return;
  const std::lock_guard lock(current_log->mutex);
  std::string& text = current_log->first_message;
  if (!text.empty()) return;
  text = message;
  text.erase(text.find_last_not_of(" \n") + 1);
}

constexpr int kMostPieces = 512;

// A second pool would fight OpenMP's spinning threads for the cores.
int run_on_torch_threads(void* context, halide_task_t task, int first, int count,
                         uint8_t* closure) {
  if (count == 1) return task(context, first, closure);
  std::atomic<int> status{0};
  std::atomic<bool> taken[kMostPieces] = {};
  const int64_t pieces = std::min(count, kMostPieces);
  const auto take = [&](int64_t piece) {
    if (taken[piece].exchange(true, std::memory_order_relaxed)) return false;
    const int64_t end = (piece + 1) * count / pieces;
    for (int64_t i = piece * count / pieces; i < end && status == 0; ++i) {
      if (const int failure = task(context, first + static_cast<int>(i), closure)) status = failure;
    }
    return true;
  };
  const bool ran = parallel_for(pieces, 1, [&, log = current_log](int64_t begin, int64_t end) {
    const LogScope scope(log);
    for (int64_t piece = begin; piece < end; ++piece) take(piece);
    // Cores differ in speed, so one that is done works backwards through its neighbour's share.
    for (int64_t back = 1; take((begin - back + pieces) % pieces); ++back) {
    }
  });
  return ran ? status.load() : halide_error_code_generic_error;
}

void* allocate_intermediate(void*, size_t bytes) {
  void* memory = platform::allocate_aligned(bytes);
  if (memory) platform::prefer_huge_pages(memory, bytes);
  return memory;
}

void free_intermediate(void*, void* memory) { platform::free_aligned(memory); }

KernelError::Cause cause_of(int status) {
  switch (status) {
    case halide_error_code_out_of_memory:
      return KernelError::Cause::kOutOfMemory;
    case halide_error_code_access_out_of_bounds:
    case halide_error_code_explicit_bounds_too_small:
    case halide_error_code_constraints_make_required_region_smaller:
    case halide_error_code_constraint_violated:
      return KernelError::Cause::kRejectedSizes;
    default:
      return KernelError::Cause::kFailed;
  }
}

}  // namespace

std::vector<Kernel> Kernel::load(const Library& library) {
  library.set_error_handler(record_error);
  library.set_do_par_for(run_on_torch_threads);
  library.set_malloc(allocate_intermediate);
  library.set_free(free_intermediate);
  CudaHandoff::install(library);

  std::vector<Kernel> kernels;
  for (const KernelEntry* entry = library.kernels; entry->run; ++entry) {
    kernels.emplace_back(library, *entry);
  }
  return kernels;
}

halide_buffer_t Kernel::wrap(int index, void* data, halide_dimension_t* dimensions,
                             int device) const {
  // An empty tensor's pointer is null, which Halide takes for a bounds query.
  alignas(128) static uint8_t nothing[128];
  if (!data) data = nothing;

  halide_buffer_t buffer{};
  buffer.type = parameter(index).type;
  buffer.dimensions = parameter(index).dimensions;
  buffer.dim = dimensions;
  if (device == kCpu) {
    buffer.host = static_cast<uint8_t*>(data);
  } else {
    buffer.device = reinterpret_cast<uint64_t>(data);
    buffer.device_interface = library_->cuda_device_interface();
  }
  return buffer;
}

void Kernel::run(void** arguments, int device) const {
  ErrorLog log;
  const LogScope scope(&log);
  const int status =
      device == kCpu ? run_(arguments) : CudaHandoff(*library_, device).run(run_, arguments);
  if (status == 0) return;
  if (log.first_message.empty()) log.first_message = "Halide error " + std::to_string(status);
  throw KernelError(log.first_message, cause_of(status));
}

}  // namespace halide_torch
