/* types.h: integers of fixed width. No kernel includes a system header, since those cost compile time. */
typedef __INT8_TYPE__ sg_i8;
typedef __UINT8_TYPE__ sg_u8;
typedef __UINT16_TYPE__ sg_u16;
typedef __INT32_TYPE__ sg_i32;
typedef __UINT32_TYPE__ sg_u32;
typedef __INT64_TYPE__ sg_i64;
typedef __UINT64_TYPE__ sg_u64;
