/* Scans fixed-size records, and returns those with a field in a range.
 *
 * The input is a struct filter, and the first read starts at its offset. So is the result, followed
 * by the matches. Until its offset reaches its end, the caller passes it in again to go on.
 */
#include "byway.h"

#define RECORD_BYTES 2048 /* at most */
#define HOP_BYTES 16384   /* at most */
#define HOPS 4096         /* in one chain */
#define ROOM (BYWAY_SCRATCH_BYTES - sizeof(struct filter) - 8)

struct filter {
	__u64 offset, end;
	__u64 mask, low, span; /* a match has (field & mask) - low <= span */
	__u32 record_bytes, field_offset;
};

extern struct byway_chain byway_context;

/* Not static, so that the kernel verifies it once and not once for each record. */
__attribute__((noinline)) int copy(__u64 to, __u64 from, __u64 len)
{
	struct byway_chain *chain = &byway_context;

	if (to > BYWAY_SCRATCH_BYTES || from > HOP_BYTES || len > RECORD_BYTES)
		return 0;
	for (__u64 i = 0; i < len && to + i <= BYWAY_SCRATCH_BYTES - 8; i += 8)
		*(__u64 *)(chain->scratch + to + i) = *(const __u64 *)(chain->data + from + i);
	return 0;
}

static __u64 used;

BYWAY_CHAIN(filter, chain)
{
	struct filter *filter = (void *)chain->scratch;
	const __u8 *field = chain->data + filter->field_offset % RECORD_BYTES;
	__u64 size = filter->record_bytes, len = chain->data_len, at;
	__u64 mask = filter->mask, low = filter->low, span = filter->span;

	if (size == 0 || size > RECORD_BYTES || len > HOP_BYTES)
		return 1;
	if (len < size)
		filter->end = filter->offset; /* the file ends here */
	for (at = 0; at + size <= len; at += size) {
		if ((*(const __u64 *)(field + at) & mask) - low > span)
			continue;
		if (used + size > ROOM)
			break;
		copy(sizeof(*filter) + used, at, size);
		used += size;
	}
	filter->offset += at;
	if (filter->offset >= filter->end || at + size <= len || chain->hop == HOPS)
		return byway_done(chain, sizeof(*filter) + used);
	len = filter->end - filter->offset;
	return byway_read(chain, filter->offset, len < HOP_BYTES ? len : HOP_BYTES);
}
