// The dialect, in OpenCL C 1.2. cuda.h defines the same names.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

#define ENTRY __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define DEVICE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local                                // points to what is SHARED
#define SHARED __local __attribute__((aligned(16)))  // by the threads of a group
#define TABLE __constant

// A compiler for CPUs keeps a copy of each thread's values at each barrier, so unrolling only slows it down.
#ifdef ON_PROCESSOR
#define UNROLLED _Pragma("nounroll")
#else
#define UNROLLED _Pragma("unroll")
#endif

#define THREAD ((int)get_local_id(0))
#define GROUP ((Index)get_group_id(0))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define NEEDED(x)

#define float_bits(x) as_uint(x)
#define bits_float(x) as_float((uint)(x))
#define double_bits(x) as_ulong(x)
#define bits_double(x) as_double((ulong)(x))
#define nearest_int(x) convert_int_sat(rint(x))
#define high_product(a, b) mul_hi((ulong)(a), (ulong)(b))
#define leading_zeros(x) ((int)clz((ulong)(x)))
#define compare_and_swap(place, old, next) atomic_cmpxchg(place, old, next)
