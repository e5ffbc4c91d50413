/* Byway storage functions. Compile with: clang -target bpf -O2 -g -ffreestanding -c function.c
 *
 * A chain starts with one read of a file. Your function is then called once per hop. Each time it
 * asks for more reads, finishes with a result, or fails by returning anything but 0.
 *
 *     BYWAY_CHAIN(follow, chain)
 *     {
 *         __u64 next = *(const __u64 *)chain->data;
 *         return next ? byway_read(chain, next, 8) : byway_done(chain, 0);
 *     }
 *
 * memcpy, memmove, memset and memcmp work at any length. There is no other C library.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef BYWAY_H
#define BYWAY_H

typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;

#define BYWAY_MAX_READS 16       /* in one hop */
#define BYWAY_DATA_BYTES 65536   /* in one hop, over all its reads */
#define BYWAY_SCRATCH_BYTES 4096
#define BYWAY_RESULT_BYTES 65536
#define BYWAY_MAX_FILES 64

struct byway_read {
	__u64 offset; /* in the file; neither field needs any alignment */
	__u64 len;
};

struct byway_chain {
	/* Set before each call. */
	__u32 hop;       /* 0 in the first call */
	__u32 input_len; /* the bytes of scratch that the caller filled */
	__u32 count;     /* the reads in data */
	__u32 data_len;  /* the sum of got[0] to got[count - 1] */

	/* Zero before each call. byway_read and byway_done set them. */
	__u32 done;
	__u32 result_len;
	__u32 next_count;

	__u32 file_count; /* the files that the caller gave; set before each call */

	/* byway_read_file and byway_append set these. */
	__u8 next_file[BYWAY_MAX_READS];
	__u32 append_count, append_offset, append_len;
	__u32 reserved; /* aligns scratch and data to cache lines */

	__u32 got[BYWAY_MAX_READS]; /* each read's length, which is short at the end of the file */
	struct byway_read next[BYWAY_MAX_READS];

	/* The caller's input, then zeros. It lasts from hop to hop, and holds the result. */
	__u8 scratch[BYWAY_SCRATCH_BYTES];

	/* Read-only: the reads back to back, each as long as was asked for, then zeros. */
	__u8 data[BYWAY_DATA_BYTES];
};

#define BYWAY_INLINE static inline __attribute__((always_inline, unused))

/* Adds a read of file 0 to the next hop. Returns 0. One too many ends the chain with an error. */
BYWAY_INLINE int byway_read(struct byway_chain *chain, __u64 offset, __u64 len)
{
	struct byway_read *read = &chain->next[chain->next_count++ % BYWAY_MAX_READS];

	read->offset = offset;
	read->len = len;
	return 0;
}

/* The same for any of the chain's files. A number that it lacks ends the chain with an error. */
BYWAY_INLINE int byway_read_file(struct byway_chain *chain, __u64 file, __u64 offset, __u64 len)
{
	chain->next_file[chain->next_count % BYWAY_MAX_READS] =
		(__u8)(file < BYWAY_MAX_FILES ? file : BYWAY_MAX_FILES);
	return byway_read(chain, offset, len);
}

/* Adds bytes of scratch or data to the result, as they are when this call of your function returns.
 * Each hop may do that once. Returns 0. */
BYWAY_INLINE int byway_append(struct byway_chain *chain, const void *from, __u64 len)
{
	__u64 offset = (__u64)from - (__u64)chain;

	chain->append_count++;
	chain->append_offset = (offset | len) >> 32 ? 0 : (__u32)offset;
	chain->append_len = (__u32)len;
	return 0;
}

/* Ends the chain. Its result is what was appended, and then the first len bytes of scratch.
 * Returns 0. */
BYWAY_INLINE int byway_done(struct byway_chain *chain, __u32 len)
{
	chain->done = 1;
	chain->result_len = len;
	return 0;
}

#ifdef __bpf__

/* Keeps clang from turning a function's loops into calls of memset or memcpy, which its BPF back
 * end rejects. -ffreestanding does that for every function. */
#define BYWAY_NO_BUILTIN __attribute__((no_builtin))

/* Byway's linker replaces calls to these three with native code, so only the kernel runs their
 * bodies. `used` keeps clang from changing their parameters. */
#define BYWAY_NATIVE static __attribute__((noinline, used)) BYWAY_NO_BUILTIN

BYWAY_NATIVE void __byway_memmove(__u8 *to, const __u8 *from, __u64 len)
{
	if ((__u64)to <= (__u64)from)
		for (__u64 i = 0; i < len; i++)
			to[i] = from[i];
	else
		while (len--)
			to[len] = from[len];
}

BYWAY_NATIVE void __byway_memset(__u8 *to, int value, __u64 len)
{
	for (__u64 i = 0; i < len; i++)
		to[i] = (__u8)value;
}

BYWAY_NATIVE int __byway_memcmp(const __u8 *a, const __u8 *b, __u64 len)
{
	for (__u64 i = 0; i < len; i++)
		if (a[i] != b[i])
			return a[i] < b[i] ? -1 : 1;
	return 0;
}

/* Copies `count` values of `type`, if `len` has the bit for that many bytes. Accesses need no
 * alignment, but clang would copy a byte at a time unless it believed them aligned. */
#define BYWAY_COPY_PART(type, count)                                         \
	if (len & sizeof(type[count])) {                                     \
		struct __attribute__((may_alias)) part { type value[count]; }; \
		*(struct part *)((__u8 *)to + at) =                          \
			*(const struct part *)((const __u8 *)from + at);     \
		at += sizeof(struct part);                                   \
	}

BYWAY_INLINE void *byway_memcpy(void *to, const void *from, __SIZE_TYPE__ len)
{
#ifdef __OPTIMIZE__
	if (__builtin_constant_p(len) && len < 128) {
		__u64 at = 0;

		BYWAY_COPY_PART(__u64, 8)
		BYWAY_COPY_PART(__u64, 4)
		BYWAY_COPY_PART(__u64, 2)
		BYWAY_COPY_PART(__u64, 1)
		BYWAY_COPY_PART(__u32, 1)
		BYWAY_COPY_PART(__u16, 1)
		BYWAY_COPY_PART(__u8, 1)
		return to;
	}
#endif
	__byway_memmove(to, from, len);
	return to;
}

BYWAY_INLINE void *byway_memmove(void *to, const void *from, __SIZE_TYPE__ len)
{
	__byway_memmove(to, from, len);
	return to;
}

BYWAY_INLINE void *byway_memset(void *to, int value, __SIZE_TYPE__ len)
{
#ifdef __OPTIMIZE__
	if (__builtin_constant_p(len) && len <= 32)
		return __builtin_memset(to, value, len);
#endif
	__byway_memset(to, value, len);
	return to;
}

BYWAY_INLINE int byway_memcmp(const void *a, const void *b, __SIZE_TYPE__ len)
{
	return __byway_memcmp(a, b, len);
}

/* The standard names are overloads, so that a program may also declare or define them itself. */
#define BYWAY_STANDARD(result, name, first, second)                                  \
	BYWAY_INLINE __attribute__((overloadable)) result name(first a, second b, __SIZE_TYPE__ len) \
		__attribute__((enable_if(1, "")))                                    \
	{                                                                            \
		return byway_##name(a, b, len);                                      \
	}

#ifndef memcpy
BYWAY_STANDARD(void *, memcpy, void *, const void *)
#endif
#ifndef memmove
BYWAY_STANDARD(void *, memmove, void *, const void *)
#endif
#ifndef memset
BYWAY_STANDARD(void *, memset, void *, int)
#endif
#ifndef memcmp
BYWAY_STANDARD(int, memcmp, const void *, const void *)
#endif

#define __builtin_memcpy byway_memcpy
#define __builtin_memmove byway_memmove
#define __builtin_memset byway_memset
#define __builtin_memcmp byway_memcmp

#else /* A native build, for testing. */
#include <string.h>
#define BYWAY_NO_BUILTIN
#endif

/* Older versions of clang drop no_builtin from a function that was declared with a prototype. */
#if defined(__bpf__) && __clang_major__ < 19 && !defined(__cplusplus) && __STDC_VERSION__ <= 201710L
#define BYWAY_HOP_PARAMETERS
#pragma clang diagnostic ignored "-Wstrict-prototypes"
#if __has_warning("-Wdeprecated-non-prototype")
#pragma clang diagnostic ignored "-Wdeprecated-non-prototype"
#endif
#else
#define BYWAY_HOP_PARAMETERS struct byway_chain *
#endif

/* Defines the object's one entry point. The context is a variable in a section of its own and the
 * entry point passes for a socket filter, so that the kernel can run the same object. */
#define BYWAY_CHAIN(name, chain)                                                  \
	struct byway_chain byway_context __attribute__((section(".bss.byway")));  \
	BYWAY_INLINE int name##_hop(BYWAY_HOP_PARAMETERS);                        \
	__attribute__((section("socket"), used)) BYWAY_NO_BUILTIN                 \
	int name(void *packet)                                                    \
	{                                                                         \
		(void)packet;                                                     \
		return name##_hop(&byway_context);                                \
	}                                                                         \
	BYWAY_INLINE BYWAY_NO_BUILTIN int name##_hop(struct byway_chain *chain)

/* Unoptimised, clang's BPF back end folds loads of constants, and gets some of them wrong. */
#if defined(__bpf__) && !defined(__OPTIMIZE__) && !defined(BYWAY_ALLOW_O0)
#error "compile with -O2: without it, clang can emit wrong BPF code"
#endif

#endif
