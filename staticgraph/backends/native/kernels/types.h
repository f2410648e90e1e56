/* types.h: integers. sg_int is the one type of indices, counts and strides, and is as wide as a pointer.
 * GCC and Clang need no system header, and those cost compile time. SG_PLAIN_C treats them as any other compiler. */
#if (defined(__GNUC__) || defined(__clang__)) && !defined(SG_PLAIN_C)
#define SG_GNU_C
#define SG_INTEGER(standard, predefined) predefined
#else
#include <stdint.h>
#define SG_INTEGER(standard, predefined) standard
#endif
typedef SG_INTEGER(int8_t, __INT8_TYPE__) sg_i8;
typedef SG_INTEGER(uint8_t, __UINT8_TYPE__) sg_u8;
typedef SG_INTEGER(int16_t, __INT16_TYPE__) sg_i16;
typedef SG_INTEGER(uint16_t, __UINT16_TYPE__) sg_u16;
typedef SG_INTEGER(int32_t, __INT32_TYPE__) sg_i32;
typedef SG_INTEGER(uint32_t, __UINT32_TYPE__) sg_u32;
typedef SG_INTEGER(int64_t, __INT64_TYPE__) sg_i64;
typedef SG_INTEGER(uint64_t, __UINT64_TYPE__) sg_u64;
typedef SG_INTEGER(intptr_t, __INTPTR_TYPE__) sg_int;
typedef SG_INTEGER(uintptr_t, __UINTPTR_TYPE__) sg_uint;
