/* The walk along the leaves that range scans and sums share.
 *
 * The input is a struct scan, and the first read its cursor's node. So is the result, followed by
 * any records. Unless it is finished, the caller passes it in again to go on.
 *
 * Each hop reads one node, and after it the values that the last hop asked for, with one read for
 * those that are neighbours in the log.
 */
#include "btree.h"

#define RECORDS 56 /* as many as fit in scratch */
#define HOPS 16384 /* in one chain */

struct scan {
	struct cursor cursor; /* its key is the first that remains */
	__u64 end;
	__u64 sum;
	__u64 last_key; /* the highest in an inner node, which the leaves must include */
	__u8 finished, in_leaves, records, pending;
	__u32 reserved;
	struct {
		__u64 key;
		struct value value;
	} record[RECORDS];
};

/* Asks for the values in a leaf that are wanted and fit in this hop, and moves the cursor on. */
BYWAY_INLINE int request_values(struct byway_chain *chain, struct scan *scan, const struct node *leaf,
				int keep)
{
	struct cursor *cursor = &scan->cursor;
	__u64 first = 0, end = FANOUT, slot;

	if (leaf->key[0] < cursor->key) {
		first = slot_of(leaf, cursor->key);
		first += leaf->key[first] < cursor->key;
	}
	if (leaf->key[FANOUT - 1] >= scan->end) {
		end = slot_of(leaf, scan->end);
		end += leaf->key[end] < scan->end;
	}
	if (keep && end - first > RECORDS - (__u64)scan->records)
		end = first + RECORDS - scan->records;

	for (slot = first; slot < end && chain->next_count < BYWAY_MAX_READS;) {
		__u64 start = leaf->pointer[masked(slot, 31)], next = start;

		if (!points_forward(start, cursor))
			return DAMAGED;
		do
			next += VALUE_BYTES;
		while (++slot < end && leaf->pointer[masked(slot, 31)] == next);
		byway_read(chain, start - POINTER, next - start);
	}
	scan->pending = slot - first;
	for (__u64 i = 0; keep && i < scan->pending; i++)
		scan->record[masked(scan->records + i, 63)].key = leaf->key[masked(first + i, 31)];

	if (slot < FANOUT) {
		cursor->key = leaf->key[masked(slot, 31)];
		scan->finished = cursor->key >= scan->end;
	} else if (leaf->next) {
		__u64 next = leaf->next | POINTER;

		if (!points_forward(next, cursor) || next % sizeof(*leaf))
			return DAMAGED;
		cursor->offset = next - POINTER;
		cursor->low = leaf->key[FANOUT - 1] + 1;
		cursor->not_high = 0;
		scan->finished = cursor->low == scan->end;
	} else {
		scan->finished = 1;
		return leaf->key[FANOUT - 1] < scan->last_key ? DAMAGED : 0;
	}
	return 0;
}

/* Keeps the records, or adds up their values. */
BYWAY_INLINE int scan_hop(struct byway_chain *chain, int keep)
{
	struct scan *scan = (void *)chain->scratch;
	const struct node *node = (void *)chain->data;
	const struct value *values = (void *)(node + 1);
	__u64 pending = masked(scan->pending, 31), sum = 0;

	if (chain->data_len != sizeof(*node) + pending * VALUE_BYTES)
		return DAMAGED;
	if (keep) {
		for (__u64 i = 0; i < pending; i++)
			scan->record[masked(scan->records + i, 63)].value = values[i];
		scan->records += pending;
	} else {
		/* What was not read is zero. */
#pragma unroll
		for (int i = 0; i < FANOUT; i++)
			sum += values[i].word[0];
		scan->sum += sum;
	}
	scan->pending = 0;
	if (scan->finished || scan->records == RECORDS || chain->hop == HOPS)
		return byway_done(chain, (__u8 *)&scan->record[scan->records] - chain->scratch);

	if (!is_valid(node, &scan->cursor) || (scan->in_leaves && node->type != LEAF))
		return DAMAGED;
	if (node->type == INNER) {
		if (node->key[FANOUT - 1] > scan->last_key)
			scan->last_key = node->key[FANOUT - 1];
		return descend(chain, node, &scan->cursor, slot_of(node, scan->cursor.key));
	}
	scan->in_leaves = 1;
	byway_read(chain, 0, sizeof(*node));
	if (request_values(chain, scan, node, keep))
		return DAMAGED;
	chain->next[0].offset = scan->cursor.offset;
	return 0;
}
