// The one machine of this process, and the means by which tests watch and disturb it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "machine.h"

namespace simulator {

struct LaunchRecord {
  std::string kernel;
  const char* ptx;  // Of its module, which is never unloaded.
  const Context* context;
  const Stream* stream;  // The handle as given, so null for the null stream.
  long thread;
  ptx::Launch launch;
  ptx::Traffic traffic;  // Empty until the kernel has run.
};

// Ways to make a sound handoff behave as a broken one, to show that the tests notice.
enum class Sabotage { kNone, kNullStream, kOwnContext, kDroppedOffset };

struct PlannedFailure {
  std::string call;
  int calls_to_spare;
  Status status;
};

struct Harness {
  Harness();

  std::mutex mutex;
  Machine machine;
  Sabotage sabotage = Sabotage::kNone;
  std::optional<PlannedFailure> failure;
  std::map<std::string, long> calls;
  ptx::ThreadOrder thread_order = ptx::ThreadOrder::kForward;
  bool recording = false, sampling = false;
  size_t bytes_before = 0;  // That were allocated when the recording began.
  std::vector<std::shared_ptr<LaunchRecord>> launches;
};

Harness& harness();

// The body of every entry point: takes the lock, counts the call, and turns an Error to a status.
Status serve(const char* call, const std::function<void(Machine&)>& body);

// Why this thread's last call failed with `status`.
const char* reason_for(Status status);

}  // namespace simulator

#define SIMULATOR_EXPORT extern "C" __attribute__((visibility("default")))
