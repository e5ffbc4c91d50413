/* Byway storage functions. Compile with: clang -target bpf -O2 -g -c function.c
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
	__u32 reserved[9]; /* aligns scratch and data to cache lines */

	__u32 got[BYWAY_MAX_READS]; /* each read's length, which is short at the end of the file */
	struct byway_read next[BYWAY_MAX_READS];

	/* The caller's input, then zeros. It lasts from hop to hop, and holds the result. */
	__u8 scratch[BYWAY_SCRATCH_BYTES];

	/* Read-only: the reads back to back, each as long as was asked for, then zeros. */
	__u8 data[BYWAY_DATA_BYTES];
};

#define BYWAY_INLINE static inline __attribute__((always_inline, unused))

/* Adds a read to the next hop. Returns 0. One too many ends the chain with an error. */
BYWAY_INLINE int byway_read(struct byway_chain *chain, __u64 offset, __u64 len)
{
	struct byway_read *read = &chain->next[chain->next_count++ % BYWAY_MAX_READS];

	read->offset = offset;
	read->len = len;
	return 0;
}

/* Ends the chain, with the first len bytes of scratch as its result. Returns 0. */
BYWAY_INLINE int byway_done(struct byway_chain *chain, __u32 len)
{
	chain->done = 1;
	chain->result_len = len;
	return 0;
}

/* Defines the object's one entry point. The context is a variable in a section of its own and the
 * entry point passes for a socket filter, so that the kernel can run the same object. */
#define BYWAY_CHAIN(name, chain)                                                  \
	struct byway_chain byway_context __attribute__((section(".bss.byway")));  \
	BYWAY_INLINE int name##_hop(struct byway_chain *chain);                   \
	__attribute__((section("socket"), used)) int name(void *packet)           \
	{                                                                         \
		(void)packet;                                                     \
		return name##_hop(&byway_context);                                \
	}                                                                         \
	BYWAY_INLINE int name##_hop(struct byway_chain *chain)

#endif
