#include "harness.h"

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>
#include <utility>

namespace simulator {
namespace {

thread_local Status last_failure = kSuccess;
thread_local char reason[512];

Sabotage sabotage_named(std::string_view name) {
  if (name.empty()) return Sabotage::kNone;
  if (name == "null_stream") return Sabotage::kNullStream;
  if (name == "own_context") return Sabotage::kOwnContext;
  if (name == "dropped_offset") return Sabotage::kDroppedOffset;
  std::fprintf(stderr, "simulator: unknown sabotage %s\n", name.data());
  std::abort();
}

void write_list(std::ostream& json, const auto& items, auto write_item) {
  const char* separator = "";
  json << '[';
  for (const auto& item : items) json << std::exchange(separator, ","), write_item(item);
  json << ']';
}

void write_launch(std::ostream& json, const LaunchRecord& record) {
  const auto write_numbers = [&](const char* key, const auto& numbers) {
    json << ",\"" << key << "\":";
    write_list(json, numbers, [&](auto number) { json << number; });
  };
  json << std::boolalpha << "{\"kernel\":\"" << record.kernel << '"'
       << ",\"device\":" << record.context->device
       << ",\"in_primary_context\":" << record.context->primary
       << ",\"stream\":" << reinterpret_cast<uint64_t>(record.stream)
       << ",\"thread\":" << record.thread << ",\"widest_load\":" << record.traffic.widest_load
       << ",\"widest_store\":" << record.traffic.widest_store
       << ",\"bytes_loaded\":" << record.traffic.loaded
       << ",\"bytes_stored\":" << record.traffic.stored
       << ",\"shared_bytes\":" << record.launch.shared_bytes
       << ",\"ptx_address\":" << reinterpret_cast<uint64_t>(record.ptx);
  write_numbers("counts", std::bit_cast<std::array<double, 8>>(record.traffic.counts));
  write_numbers("grid", record.launch.grid);
  write_numbers("block", record.launch.block);
  write_numbers("arguments", record.launch.arguments);
  json << '}';
}

}  // namespace

Harness::Harness() {
  const char* name = std::getenv("HALIDE_TORCH_SABOTAGE");
  sabotage = sabotage_named(name ? name : "");
}

Harness& harness() {
  static Harness* const instance = new Harness;  // Torch calls in until the process ends.
  return *instance;
}

Status serve(const char* call, const std::function<void(Machine&)>& body) {
  Harness& state = harness();
  const std::lock_guard lock(state.mutex);
  ++state.calls[call];
  try {
    if (state.failure && state.failure->call == call && state.failure->calls_to_spare-- == 0) {
      throw Error(std::exchange(state.failure, std::nullopt)->status, "injected failure");
    }
    body(state.machine);
    return kSuccess;
  } catch (const Error& error) {
    std::snprintf(reason, sizeof reason, "%s (simulated %s)", error.what(), call);
    // The driver has no way to return a reason, and these ones are hard to guess.
    if (error.status == kInvalidPtx) std::fprintf(stderr, "simulator: %s\n", error.what());
    return last_failure = error.status;
  }
}

const char* reason_for(Status status) {
  // Any other status came from the real libcudart, which finds no driver that it can use.
  return status == last_failure ? reason : "the simulator lacks this call";
}

// For control.py.

SIMULATOR_EXPORT int simulator_context_depth() { return this_thread().contexts.size(); }

SIMULATOR_EXPORT void simulator_set_compute_capability(int device, int major, int minor) {
  const std::lock_guard lock(harness().mutex);
  harness().machine.compute_capability.at(device) = {major, minor};
}

SIMULATOR_EXPORT void simulator_plan_failure(const char* call, int calls_to_spare, Status status) {
  const std::lock_guard lock(harness().mutex);
  harness().failure = {call, calls_to_spare, status};
}

// Returns whether a planned failure was still to come.
SIMULATOR_EXPORT bool simulator_cancel_failure() {
  const std::lock_guard lock(harness().mutex);
  return std::exchange(harness().failure, std::nullopt).has_value();
}

SIMULATOR_EXPORT void simulator_set_thread_order(ptx::ThreadOrder order) {
  const std::lock_guard lock(harness().mutex);
  harness().thread_order = order;
}

SIMULATOR_EXPORT void simulator_set_recording(bool recording, bool sampling) {
  const std::lock_guard lock(harness().mutex);
  harness().recording = recording, harness().sampling = sampling;
  if (!recording) return;
  harness().launches.clear();
  harness().bytes_before = harness().machine.peak_bytes = harness().machine.allocated_bytes;
}

// JSON: how often each entry point was ever called, and the launches of the latest recording.
SIMULATOR_EXPORT const char* simulator_report() {
  const std::lock_guard lock(harness().mutex);
  std::ostringstream json;
  json << "{\"calls\":";
  write_list(json, harness().calls, [&](const auto& entry) {
    json << "[\"" << entry.first << "\"," << entry.second << ']';
  });
  json << ",\"peak_bytes\":" << harness().machine.peak_bytes - harness().bytes_before;
  json << ",\"launches\":";
  write_list(json, harness().launches, [&](const auto& record) { write_launch(json, *record); });
  json << '}';
  static thread_local std::string text;
  return (text = json.str()).c_str();
}

}  // namespace simulator
