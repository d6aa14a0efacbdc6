#include "sampling.h"

#include <algorithm>
#include <set>

namespace simulator::ptx {
namespace {

constexpr size_t kMostTouches = 1 << 14;
constexpr uint64_t kSector = 32, kLine = 128, kBanks = 32;

}  // namespace

void Sampler::note_access(const Thread& thread, uint64_t address, size_t bytes, Access access,
                          bool is_shared) {
  Trace& trace = threads_[thread.number - 1];
  if (++trace.count > kMostTouches) return;
  trace.touches.push_back(
      {address, uint32_t(thread.next), thread.jumps, uint32_t(bytes), access, is_shared});
}

double Sampler::count_warp(size_t first) {
  // The lanes' nth visits to one instruction make one request.
  std::map<std::pair<uint32_t, uint32_t>, std::vector<Touch>> requests;
  double weight = 1;
  for (size_t lane = first; lane < std::min(first + kWarp, threads_.size()); ++lane) {
    const Trace& trace = threads_[lane];
    std::unordered_map<uint32_t, uint32_t> visits;
    for (const Touch& touch : trace.touches) {
      requests[{touch.instruction, visits[touch.instruction]++}].push_back(touch);
    }
    weight = std::max(weight, double(trace.count) / kMostTouches);
  }
  std::set<uint32_t> waits;  // Loads with no jump between them are in flight together.
  for (const auto& [where, lanes] : requests) {
    const Touch& leader = lanes.front();
    std::set<uint64_t> words, sectors, lines, places;
    std::array<int, kBanks> depths{};
    for (const Touch& lane : lanes) {
      places.insert(lane.address), sectors.insert(lane.address / kSector);
      lines.insert(lane.address / kLine);
      for (uint64_t byte = lane.address; byte < lane.address + lane.bytes; byte += 4) {
        depths[byte / 4 % kBanks] += words.insert(byte / 4).second;
      }
    }
    totals_.wavefronts += weight * (leader.is_shared ? std::ranges::max(depths) : lines.size());
    if (leader.is_shared) continue;
    const bool writes = leader.access != Access::kLoad;
    if (leader.access == Access::kAtomic) {
      totals_.atomic_sectors += weight * sectors.size() * lanes.size() / places.size();
      for (const Touch& lane : lanes) {
        atomics_[lane.address].resize(sampled_ + 1);
        atomics_[lane.address][sampled_] += weight;
      }
    }
    for (const uint64_t sector : sectors) {
      const bool is_new = !(seen_[sector] & (1 << writes));
      seen_[sector] |= 1 << writes;
      if (is_new || writes) totals_.l2_bytes += weight * kSector;
      if (!is_new) continue;
      if (!writes) waits.insert(leader.jumps);
      const auto holds = [&](const Range& range) { return range.holds(sector * kSector, 1); };
      const size_t allocation = std::ranges::find_if(allocations_, holds) - allocations_.begin();
      if (allocation < allocations_.size()) moved_[{allocation, writes}] += weight * kSector;
    }
  }
  return weight * waits.size();
}

void Sampler::end_block() {
  double most_slots = 0, most_waits = 0;
  for (size_t first = 0; first < threads_.size(); first += kWarp) {
    double slots = 0;
    for (size_t lane = first; lane < std::min(first + kWarp, threads_.size()); ++lane) {
      slots = std::max<double>(slots, threads_[lane].slots);
    }
    totals_.slots += slots;
    most_slots = std::max(most_slots, slots), most_waits = std::max(most_waits, count_warp(first));
  }
  totals_.slots_in_a_warp += most_slots, totals_.waits_in_a_warp += most_waits;
  threads_.assign(threads_.size(), {}), seen_.clear(), ++sampled_;
}

Counts Sampler::counts(uint64_t blocks) const {
  const double times = double(blocks) / sampled_;
  Counts all = totals_;
  all.slots *= times, all.wavefronts *= times, all.l2_bytes *= times, all.atomic_sectors *= times;
  all.slots_in_a_warp /= sampled_, all.waits_in_a_warp /= sampled_;
  for (const auto& [key, bytes] : moved_) {
    all.memory_bytes += std::min<double>(allocations_[key.first].bytes, bytes * times);
  }
  // An address that most of the sample adds to is taken to be one that most blocks do.
  for (const auto& [address, by_block] : atomics_) {
    double sum = 0, visitors = 0;
    for (const double count : by_block) sum += count, visitors += count > 0;
    const bool is_common = visitors > 1 && 2 * visitors > sampled_;
    all.atomics_at_one_place = std::max(all.atomics_at_one_place, is_common ? sum * times : sum);
  }
  return all;
}

}  // namespace simulator::ptx
