// The dialect, in CUDA C++ for a platform whose long has 64 bits. opencl.h defines the same names.
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

#define ENTRY extern "C" __global__ __launch_bounds__(BOUNDS) void
#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__ __align__(16)
#define TABLE __constant__
#define UNROLLED _Pragma("unroll")

#define THREAD ((int)threadIdx.x)
#define GROUP ((Index)blockIdx.x)
#define SYNC() __syncthreads()
#define NEEDED(x) asm volatile("" : : "f"(x))  // a float, so that its load is not put off

#define float_bits(x) __float_as_uint(x)
#define bits_float(x) __uint_as_float((uint)(x))
#define double_bits(x) ((ulong)__double_as_longlong(x))
#define bits_double(x) __longlong_as_double((long long)(x))
#define nearest_int(x) __float2int_rn(x)
#define high_product(a, b) ((ulong)__umul64hi(a, b))
#define leading_zeros(x) __clzll((long long)(x))
#define compare_and_swap(place, old, next) atomicCAS(place, old, next)
