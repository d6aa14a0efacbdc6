// Everything that the launcher asks of the operating system.
#pragma once

#include <cstddef>

namespace halide_torch::platform {

// Each returns null if there is no such library or symbol.
void* loaded_torch_library(const char* stem);
void* open_cuda_driver();
void* find_symbol(void* library, const char* name);

extern const char* const kCudaDriverName;

void* allocate_aligned(std::size_t bytes);
void free_aligned(void* memory);

// Page faults on fresh memory cost more than most kernels; huge pages take 512 times fewer.
void prefer_huge_pages(void* memory, std::size_t bytes);

}  // namespace halide_torch::platform
