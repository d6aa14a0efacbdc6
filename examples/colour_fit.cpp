// The extern stages of colour_fit.py. Halide's dimension 0 is a matrix's column, and 1 its row.
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <HalideRuntime.h>

#ifdef HALIDE_TORCH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>
#else
#include <ATen/ops/linalg_cholesky.h>
#include <ATen/ops/mm.h>
#endif

namespace {

struct Range {
  int min, extent;
};

Range range(const halide_buffer_t* buffer, int dimension) {
  return {buffer->dim[dimension].min, buffer->dim[dimension].extent};
}

// Before any work, Halide passes buffers with no memory to ask what the stage needs of each.
void require(halide_buffer_t* buffer, Range rows, Range columns) {
  if (!buffer->is_bounds_query()) return;
  buffer->dim[0] = {columns.min, columns.extent, 1};
  buffer->dim[1] = {rows.min, rows.extent, columns.extent};
}

// Part of a buffer as a tensor, with no copy.
at::Tensor view(const halide_buffer_t* buffer, Range rows, Range columns) {
#ifdef HALIDE_TORCH_CUDA
  auto* data = reinterpret_cast<double*>(buffer->device);
  const at::Device device(at::kCUDA, c10::cuda::current_device());
#else
  auto* data = reinterpret_cast<double*>(buffer->host);
  const at::Device device(at::kCPU);
#endif
  const int64_t pitch = buffer->dim[1].stride;
  data += (rows.min - buffer->dim[1].min) * pitch + columns.min - buffer->dim[0].min;
  return at::from_blob(data, {rows.extent, columns.extent}, {pitch, 1},
                       at::device(device).dtype(at::kDouble));
}

#ifdef HALIDE_TORCH_CUDA

// Torch's handles are already on its current stream. Both libraries are column-major, so they
// see each of these matrices transposed.
void multiply_transposed(const at::Tensor& a, const at::Tensor& b, at::Tensor out) {
  const double one = 1, zero = 0;
  TORCH_CUDABLAS_CHECK(cublasDgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_T,
                                   b.size(1), a.size(1), a.size(0), &one, b.data_ptr<double>(),
                                   b.stride(0), a.data_ptr<double>(), a.stride(0), &zero,
                                   out.data_ptr<double>(), out.stride(0)));
}

void solve_in_place(const at::Tensor& matrix, const at::Tensor& rows) {
  const cusolverDnHandle_t handle = at::cuda::getCurrentCUDASolverDnHandle();
  const cublasFillMode_t lower = CUBLAS_FILL_MODE_LOWER;
  const int size = matrix.size(0);
  const at::Tensor factor = matrix.clone(at::MemoryFormat::Contiguous);
  const at::Tensor info = matrix.new_empty({}, at::kInt);
  double* const l = factor.data_ptr<double>();

  int length = 0;
  TORCH_CUSOLVER_CHECK(cusolverDnDpotrf_bufferSize(handle, lower, size, l, size, &length));
  const at::Tensor workspace = matrix.new_empty({length});
  TORCH_CUSOLVER_CHECK(cusolverDnDpotrf(handle, lower, size, l, size, workspace.data_ptr<double>(),
                                        length, info.data_ptr<int>()));
  // This waits for the stream, as torch.linalg.cholesky does.
  TORCH_CHECK(info.item<int>() == 0, "the matrix is not positive-definite");
  TORCH_CUSOLVER_CHECK(cusolverDnDpotrs(handle, lower, size, rows.size(0), l, size,
                                        rows.data_ptr<double>(), rows.stride(0),
                                        info.data_ptr<int>()));
}

#else

void multiply_transposed(const at::Tensor& a, const at::Tensor& b, at::Tensor out) {
  at::mm_out(out, a.t(), b);
}

void solve_in_place(const at::Tensor& matrix, const at::Tensor& rows) {
  rows.copy_(rows.t().cholesky_solve(at::linalg_cholesky(matrix)).t());
}

#endif

}  // namespace

// out = transpose(a) * b, where a and b have `height` rows.
extern "C" int column_products(halide_buffer_t* a, halide_buffer_t* b, int height,
                               halide_buffer_t* out) {
  const Range all{0, height}, rows = range(out, 1), columns = range(out, 0);
  if (a->is_bounds_query() || b->is_bounds_query()) {
    require(a, all, rows);
    require(b, all, columns);
    return 0;
  }
  multiply_transposed(view(a, all, rows), view(b, all, columns), view(out, rows, columns));
  return 0;
}

// out = right * inverse(matrix), for a symmetric positive-definite matrix of `size` rows.
extern "C" int solve_positive(halide_buffer_t* matrix, halide_buffer_t* right, int size,
                              halide_buffer_t* out) {
  const Range all{0, size}, rows = range(out, 1);
  if (matrix->is_bounds_query() || right->is_bounds_query()) {
    require(matrix, all, all);
    require(right, rows, all);
    require(out, rows, all);
    return 0;
  }
  solve_in_place(view(matrix, all, all), view(out, rows, all).copy_(view(right, rows, all)));
  return 0;
}
