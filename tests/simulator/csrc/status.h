// The status codes in use. CUDA's driver and runtime number them alike.
#pragma once

#include <stdexcept>
#include <string>

namespace simulator {

#define SIMULATOR_STATUSES(X)                                          \
  X(kSuccess, 0, "CUDA_SUCCESS")                                       \
  X(kInvalidValue, 1, "CUDA_ERROR_INVALID_VALUE")                      \
  X(kOutOfMemory, 2, "CUDA_ERROR_OUT_OF_MEMORY")                       \
  X(kInvalidDevice, 101, "CUDA_ERROR_INVALID_DEVICE")                  \
  X(kInvalidContext, 201, "CUDA_ERROR_INVALID_CONTEXT")                \
  X(kInvalidPtx, 218, "CUDA_ERROR_INVALID_PTX")                        \
  X(kInvalidHandle, 400, "CUDA_ERROR_INVALID_HANDLE")                  \
  X(kIllegalState, 401, "CUDA_ERROR_ILLEGAL_STATE")                    \
  X(kNotFound, 500, "CUDA_ERROR_NOT_FOUND")                            \
  X(kIllegalAddress, 700, "CUDA_ERROR_ILLEGAL_ADDRESS")                \
  X(kMisalignedAddress, 716, "CUDA_ERROR_MISALIGNED_ADDRESS")          \
  X(kLaunchFailed, 719, "CUDA_ERROR_LAUNCH_FAILED")                    \
  X(kNotSupported, 801, "CUDA_ERROR_NOT_SUPPORTED")                    \
  X(kForbiddenInCapture, 900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED") \
  X(kCaptureInvalidated, 901, "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED") \
  X(kUnknown, 999, "CUDA_ERROR_UNKNOWN")

enum Status : int {
#define ENUMERATOR(name, code, text) name = code,
  SIMULATOR_STATUSES(ENUMERATOR)
#undef ENUMERATOR
};

inline const char* name_of(Status status) {
  switch (status) {
#define CASE(name, code, text) \
  case name:                   \
    return text;
    SIMULATOR_STATUSES(CASE)
#undef CASE
  }
  return "CUDA_ERROR_UNKNOWN";
}

// Thrown inside the simulator, and turned into a status where a call returns.
struct Error : std::runtime_error {
  Error(Status status, const std::string& reason) : std::runtime_error(reason), status(status) {}
  Status status;
};

}  // namespace simulator
