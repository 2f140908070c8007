// What CUDA C++ has built in, for the host's compiler. One thread runs at a time, so no atomic
// needs a lock.
#include <math.h>
#include <cassert>
#include <cstddef>
#include <cstring>
#include <new>
#include <tuple>
#include <type_traits>

#include <cuda_fp16.h>
#include <cuda_bf16.h>

#undef __shared__
#define __shared__ alignas(16) static
#undef __forceinline__
#define __forceinline__ inline
#define __CUDACC_VER_MAJOR__ 13

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();
}

inline long long clock64() {
    static long long now;
    return now += 1 << 24;
}

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))

inline int __clz(int x) {
    return x ? __builtin_clz(x) : 32;
}

inline int __clzll(long long x) {
    return x ? __builtin_clzll(x) : 64;
}

inline double rsqrt(double x) {
    return 1 / sqrt(x);
}

template <class A, class B>
using CommonNumber =
    std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>, std::common_type<A, B>>;

// As on a device, a NaN loses to a number.
template <class A, class B> typename CommonNumber<A, B>::type min(A a, B b) {
    return b < a || a != a ? b : a;
}

template <class A, class B> typename CommonNumber<A, B>::type max(A a, B b) {
    return a < b || a != a ? b : a;
}

template <class T> T atomicExch(T *place, std::remove_cv_t<T> value) {
    T old = *place;
    *place = value;
    return old;
}

#define STAND_IN_ATOMIC(name, outcome)                                                             \
    template <class T> T name(T *place, std::remove_cv_t<T> value) {                               \
        return atomicExch(place, outcome);                                                         \
    }
STAND_IN_ATOMIC(atomicAdd, *place + value)
STAND_IN_ATOMIC(atomicMax, max(*place, value))
STAND_IN_ATOMIC(atomicMin, min(*place, value))

template <class T> T atomicCAS(T *place, T expected, T value) {
    return atomicExch(place, *place == expected ? value : *place);
}

// Without these, a shuffle compiles by way of cuda_fp16.h's, and gives wrong values.
template <class T> T stand_in_shuffle(T value, int lane) {
    static T offered[1024];
    offered[threadIdx.x] = value;
    __syncwarp();
    T taken = lane < 0 || lane > 31 ? value : offered[(threadIdx.x & ~31) + lane];
    __syncwarp();
    return taken;
}
#define __shfl_up_sync(mask, value, by, ...) stand_in_shuffle(value, int(threadIdx.x & 31) - (by))
#define __shfl_down_sync(mask, value, by, ...) stand_in_shuffle(value, int(threadIdx.x & 31) + (by))
#define __shfl_xor_sync(mask, value, by, ...) stand_in_shuffle(value, int(threadIdx.x & 31) ^ (by))
#define __shfl_sync(mask, value, lane, ...) stand_in_shuffle(value, (lane) & 31)

// How the driver keeps a kernel's arguments until it runs, and then calls it.
template <auto Kernel> struct StandIn;
template <class... Argument, void (*Kernel)(Argument...)> struct StandIn<Kernel> {
    using Pack = std::tuple<std::remove_cv_t<Argument>...>;

    template <size_t... I> static void fill(void **from, void *to, std::index_sequence<I...>) {
        new (to) Pack(*(Argument *)from[I]...);
    }

    static size_t pack(void **from, void *to) {
        if (to)
            fill(from, to, std::index_sequence_for<Argument...>{});
        return sizeof(Pack);
    }

    static void call(void *pack) {
        std::apply(Kernel, *(Pack *)pack);
    }
};

struct StandInKernel {
    size_t (*pack)(void **, void *);
    void (*call)(void *);
    int has_barriers;
};

#define STAND_IN_KERNEL(name, has_barriers)                                                        \
    extern "C" {                                                                                   \
    StandInKernel stand_in_##name = {StandIn<name>::pack, StandIn<name>::call, has_barriers};      \
    }

// Here only so that they are precompiled.
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
