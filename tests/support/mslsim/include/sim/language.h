// Metal's keywords, macros and scalar types.
#pragma once

#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread
#define half _Float16  // a keyword in MSL, so `int half` must not compile
#define SIM_THREADGROUP_VARIABLE static __attribute__((section("tgmem"), used, loader_uninitialized))
#define METAL_FUNC inline __attribute__((always_inline))
#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define MAXFLOAT __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define M_PI_F 3.14159265358979f
#define M_LN2_F 0.69314718055995f
#define M_LOG2E_F 1.44269504088896f
#define M_SQRT2_F 1.41421356237310f
#define M_SQRT1_2_F 0.70710678118655f

typedef __bf16 bfloat;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

template <class To, class From>
constexpr To as_type(From x) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs equal sizes");
  return __builtin_bit_cast(To, x);
}
