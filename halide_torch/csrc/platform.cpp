#include "platform.h"

#include <cstdint>
#include <cstdlib>
#include <string>

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace halide_torch::platform {
namespace {
// Halide's code assumes this alignment, and may read this far past the end.
constexpr std::size_t kAlignment = 128;
}  // namespace

#ifdef _WIN32

const char* const kCudaDriverName = "nvcuda.dll";

void* loaded_torch_library(const char* stem) {
  return GetModuleHandleA((std::string(stem) + ".dll").c_str());
}

void* open_cuda_driver() { return LoadLibraryA(kCudaDriverName); }

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void* allocate_aligned(std::size_t bytes) {
  return _aligned_malloc(bytes + kAlignment, kAlignment);
}

void free_aligned(void* memory) { _aligned_free(memory); }

#else

// Containers and WSL often lack the unversioned name, which is the only one Halide tries.
const char* const kCudaDriverName = "libcuda.so.1";

void* loaded_torch_library(const char* stem) {
#ifdef __APPLE__
  const std::string name = std::string("@rpath/lib") + stem + ".dylib";
#else
  const std::string name = std::string("lib") + stem + ".so";
#endif
  return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

void* open_cuda_driver() { return dlopen(kCudaDriverName, RTLD_LAZY); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

void* allocate_aligned(std::size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, kAlignment, bytes + kAlignment) == 0 ? memory : nullptr;
}

void free_aligned(void* memory) { std::free(memory); }

#endif

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (std::size_t{4} << 20)) return;
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  const std::uintptr_t begin = (address + page - 1) / page * page;
  const std::uintptr_t end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  // A block this large is a fresh mapping. Its ends miss the huge pages, so fault them in bulk.
  if (bytes < (std::size_t{32} << 20)) return;
  constexpr std::uintptr_t kHuge = 2 << 20;
  // MADV_POPULATE_WRITE, which manylinux's headers lack. Linux before 5.14 refuses it harmlessly.
  constexpr int kPopulateWrite = 23;
  madvise(reinterpret_cast<void*>(begin), -begin % kHuge, kPopulateWrite);
  madvise(reinterpret_cast<void*>(end - end % kHuge), end % kHuge, kPopulateWrite);
#endif
}

}  // namespace halide_torch::platform
