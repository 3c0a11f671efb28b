// As much of CUDA C++ as our kernels use, for g++. It includes nothing, which keeps builds quick.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Dim { unsigned x, y, z; };

#define threadIdx shim_thread()
#define blockIdx shim_block()
#define blockDim shim_block_size()
#define gridDim shim_grid()
#define __syncthreads() shim_barrier(__LINE__)

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);

extern "C" {
Dim shim_thread(), shim_block(), shim_block_size(), shim_grid();
void shim_barrier(int line);
void shim_shuffle(void* value, int size, int bit);
void shim_atomic(void* address, int size);

UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(cbrt) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(atan2) BINARY(pow) BINARY(hypot) BINARY(fmod) BINARY(copysign) BINARY(fmax) BINARY(fmin)
float fmaf(float, float, float);
double fma(double, double, double);
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
inline long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }
inline double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }

template <class T> T __shfl_xor_sync(unsigned, T value, int bit) {
    shim_shuffle(&value, sizeof value, bit);
    return value;
}

#define ATOMIC(name, result) \
    template <class T> __attribute__((no_sanitize("thread"))) void name(T* at, T x) { \
        shim_atomic(at, sizeof x); \
        *at = result; \
    }
ATOMIC(atomicAdd, *at + x) ATOMIC(atomicMax, *at > x ? *at : x) ATOMIC(atomicMin, *at < x ? *at : x)
