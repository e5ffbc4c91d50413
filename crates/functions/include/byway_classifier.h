/* Byway classifiers. Compile with: clang -target bpf -O2 -g -c classifier.c
 *
 * A classifier is called for each request to a disk, and returns where it goes:
 *
 *     BYWAY_CLASSIFIER(read_only, request)
 *     {
 *         return request->op == BYWAY_READ ? BYWAY_FAST : byway_fail(request, BYWAY_ACCESS_DENIED);
 *     }
 *
 * Global arrays are its maps. Those marked BYWAY_CACHE are zeroed whenever the disk's function
 * withdraws its answers.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef BYWAY_CLASSIFIER_H
#define BYWAY_CLASSIFIER_H

typedef unsigned char __u8;
typedef unsigned short __u16;
typedef unsigned int __u32;
typedef unsigned long long __u64;

enum byway_op { BYWAY_READ, BYWAY_WRITE, BYWAY_WRITE_ZEROES, BYWAY_FLUSH };

/* Return any of these together, or BYWAY_COMPLETE. */
enum byway_verdict {
	BYWAY_COMPLETE = 0,        /* now, with request->status */
	BYWAY_FAST = 1,            /* to request->to[0] */
	BYWAY_TWIN = 2,            /* to request->to[1] */
	BYWAY_FUNCTION = 4,        /* to the function, with request->task */
	BYWAY_KERNEL = 8,          /* FAST and TWIN take the kernel path */
	BYWAY_BUFFER = 16,         /* read into the function's buffer, not yet the guest's */
	BYWAY_ZEROS = 32,          /* answer a read with zeros */
	BYWAY_HOOK = 64,           /* call again when all of that is done */
	BYWAY_HOOK_ON_ERROR = 128, /* call again only if some of it fails */
};

enum byway_task {
	BYWAY_SERVE,  /* do the request */
	BYWAY_LOCATE, /* say where the fast path can do it, or else do it */
	BYWAY_ENCODE, /* turn a write's data into what is stored */
	BYWAY_DECODE, /* turn what was read into the guest's data */
};

/* What the function says of the chunk that the request starts in. */
enum byway_answer_flag {
	BYWAY_IS_STORED = 1,   /* it starts at at[0] */
	BYWAY_IS_ZEROS = 2,    /* it reads as zeros */
	BYWAY_IS_WRITABLE = 4, /* it may be written there */
	BYWAY_IS_TWINNED = 8,  /* writes must reach at[1] too */
	BYWAY_IS_CODED = 16,   /* its bytes need ENCODE and DECODE */
	BYWAY_UNSERVED = 32,   /* the request itself is still to be done */
};

#define BYWAY_ACCESS_DENIED 0x286 /* an NVMe status: its type in bits 10:8, its code below */

struct byway_position {
	__u64 offset; /* in bytes */
	__u64 file;   /* the disk's own file is 0; then come backing files, then a mirror's copy */
};

struct byway_request {
	/* These are yours to change, and last as long as the request. */
	struct byway_position to[2]; /* at first, its offset in files 0 and 1 */
	__u64 offset;                /* on the disk, as the function will be told it */
	__u32 state;                 /* at first, zero */
	__u16 status;                /* that of a step that has just failed, or else zero */
	__u16 task;

	/* Writing to these is a fault, which fails the request. */
	__u64 len;
	__u8 op;
	__u8 fua;      /* the write must be durable when it completes */
	__u8 finished; /* the verdict whose steps have just finished; zero for a new request */
	__u8 failed;   /* which of FAST, TWIN and FUNCTION failed */
	__u32 chunk_shift;
	struct {
		struct byway_position at[2];
		__u32 flags;
		__u32 generation;
	} answer;
};

#define BYWAY_INLINE static inline __attribute__((always_inline))
#define BYWAY_CACHE __attribute__((section(".bss.cache")))

BYWAY_INLINE int byway_fail(struct byway_request *request, __u16 status)
{
	request->status = status;
	return BYWAY_COMPLETE;
}

/* Defines the object's one entry point. The context is a variable, so its address is a constant
 * and accesses to it need no check at run time. */
#define BYWAY_CLASSIFIER(name, request)                                           \
	struct byway_request byway_context __attribute__((section(".bss.byway"))); \
	BYWAY_INLINE int name##_body(struct byway_request *request);              \
	__attribute__((section("socket"), used)) int name(void *packet)           \
	{                                                                         \
		(void)packet;                                                     \
		return name##_body(&byway_context);                               \
	}                                                                         \
	BYWAY_INLINE int name##_body(struct byway_request *request)

/* Unoptimised, clang's BPF back end folds loads of constants, and gets some of them wrong. */
#if defined(__bpf__) && !defined(__OPTIMIZE__) && !defined(BYWAY_ALLOW_O0)
#error "compile with -O2: without it, clang can emit wrong BPF code"
#endif

#endif
