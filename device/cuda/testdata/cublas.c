// The stand-in's cuBLAS: a plain product of matrices that are stored by columns.
#include <cublas_v2.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

struct cublasContext {
  CUcontext context;
  CUstream stream;
  int callers;
};

const char *cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_ALLOC_FAILED ? "CUBLAS_STATUS_ALLOC_FAILED" : "another status";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
  ENTER;
  REQUIRE(current());
  *handle = calloc(1, sizeof **handle);
  (*handle)->context = current();
  live.handles++;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  ENTER;
  REQUIRE(current() && handle->context == current() && is_current_stream(stream));
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  ENTER;
  REQUIRE(current() && handle->context == current());
  REQUIRE(!handle->stream || is_current_stream(handle->stream));
  handle->context = NULL;
  live.handles--;
  return CUBLAS_STATUS_SUCCESS;
}

typedef struct {
  allocation *allocation;
  float *data;
  long long row, column, step; // elements from one to the next
} matrices;

typedef struct {
  work work;
  matrices a, b, c;
  int m, n, k, batch;
  float alpha, beta;
  int bits; // significant ones that a factor keeps
} product;

static float *element(matrices x, int batch, int row, int column) { return x.data + batch * x.step + row * x.row + column * x.column; }

static float cut(float x, int bits) {
  uint32_t word;
  memcpy(&word, &x, sizeof x);
  word &= ~0u << (24 - bits);
  memcpy(&x, &word, sizeof x);
  return x;
}

static void run_product(work *w) {
  product *p = (product *)w;
  for (int batch = 0; batch < p->batch; batch++) {
    for (int i = 0; i < p->m; i++) {
      for (int j = 0; j < p->n; j++) {
        float sum = 0, *c = element(p->c, batch, i, j);
        for (int l = 0; l < p->k; l++) sum += cut(*element(p->a, batch, i, l), p->bits) * cut(*element(p->b, batch, l, j), p->bits);
        *c = p->alpha * sum + (p->beta == 0 ? 0 : p->beta * *c);
      }
    }
  }
}

// locate returns matrices of so many rows and columns after the operation. They have no allocation if they are invalid.
static matrices locate(const void *address, cublasOperation_t operation, int rows, int columns, int leading, long long step, int batch) {
  bool transposed = operation == CUBLAS_OP_T;
  matrices x = {NULL, NULL, transposed ? leading : 1, transposed ? 1 : leading, step};
  if ((!transposed && operation != CUBLAS_OP_N) || leading < (transposed ? columns : rows) || (uintptr_t)address % sizeof(float)) return x;
  size_t span = (batch - 1) * x.step + (rows - 1) * x.row + (columns - 1) * x.column + 1;
  x.allocation = find((uintptr_t)address, span * sizeof(float), false);
  if (x.allocation) x.data = (float *)data_at(x.allocation, (uintptr_t)address);
  return x;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m, int n, int k,
                                          const void *alpha,
                                          const void *a, cudaDataType a_type, int a_leading, long long a_step,
                                          const void *b, cudaDataType b_type, int b_leading, long long b_step,
                                          const void *beta,
                                          void *c, cudaDataType c_type, int c_leading, long long c_step,
                                          int batch, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  bool only_caller = __atomic_add_fetch(&handle->callers, 1, __ATOMIC_SEQ_CST) == 1;
  delay();
  __atomic_sub_fetch(&handle->callers, 1, __ATOMIC_SEQ_CST);
  ENTER;
  REQUIRE(only_caller);
  REQUIRE(current() && handle->context == current() && is_current_stream(handle->stream));
  if (current()->sticky) return CUBLAS_STATUS_EXECUTION_FAILED;
  REQUIRE(a_type == CUDA_R_32F && b_type == CUDA_R_32F && c_type == CUDA_R_32F && algorithm == CUBLAS_GEMM_DEFAULT);
  REQUIRE(compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32 || compute == CUBLAS_COMPUTE_32F_FAST_16BF);
  REQUIRE(m > 0 && n > 0 && k > 0 && batch > 0);
  product p = {
      .a = locate(a, a_operation, m, k, a_leading, a_step, batch),
      .b = locate(b, b_operation, k, n, b_leading, b_step, batch),
      .c = locate(c, CUBLAS_OP_N, m, n, c_leading, c_step, batch),
      .m = m, .n = n, .k = k, .batch = batch,
      .alpha = *(const float *)alpha, .beta = *(const float *)beta,
      .bits = compute == CUBLAS_COMPUTE_32F ? 24 : compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? 11 : 8,
  };
  REQUIRE(p.a.allocation && p.b.allocation && p.c.allocation);
  p.work = (work){NULL, run_product, {p.a.allocation, p.b.allocation, p.c.allocation}, 3};
  enqueue(handle->stream, memcpy(malloc(sizeof p), &p, sizeof p));
  return CUBLAS_STATUS_SUCCESS;
}
