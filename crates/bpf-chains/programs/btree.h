/* BPF-KV's B+-tree, for the programs that search it.
 *
 * Nodes are stored level by level, so every pointer is to a higher offset. Checking that rules out cycles.
 * Indexes are masked even where they are in range, for the kernel's verifier.
 */
#include "byway.h"

#define FANOUT 31
#define VALUE_BYTES 64
#define POINTER (1ULL << 63)
#define DAMAGED 1

enum { INNER, LEAF };

struct node {
	__u64 next, type, key[FANOUT], pointer[FANOUT];
};

struct value {
	__u64 word[VALUE_BYTES / 8];
};

/* A search in progress. With only the key set, it is at the root. */
struct cursor {
	__u64 key;
	__u64 offset;   /* of the node being read; POINTER once that is the value; 0 after a miss */
	__u64 low;      /* the node's keys are at least this, */
	__u64 not_high; /* and at most the complement of this */
};

/* Keeps clang from dropping a mask that it can prove redundant, and the kernel's verifier cannot. */
BYWAY_INLINE __u64 masked(__u64 index, __u64 mask)
{
	asm volatile("" : "+r"(index));
	return index & mask;
}

BYWAY_INLINE int is_valid(const struct node *node, const struct cursor *cursor)
{
	if (node->type > LEAF || node->key[0] < cursor->low ||
	    node->key[FANOUT - 1] > ~cursor->not_high)
		return 0;
#pragma unroll
	for (int i = 1; i < FANOUT; i++)
		if (node->key[i - 1] >= node->key[i])
			return 0;
	return 1;
}

/* Whether a pointer of the cursor's node is to a higher offset than that node's. */
BYWAY_INLINE int points_forward(__u64 pointer, const struct cursor *cursor)
{
	return pointer >= (POINTER | (cursor->offset + sizeof(struct node))) && pointer < 3ULL << 62;
}

/* The last slot whose key is at most `key`, or slot 0. It counts without branches, which a random
 * key would mispredict: every eighth key first, then the seven that remain. */
BYWAY_INLINE __u64 slot_of(const struct node *node, __u64 key)
{
	__u64 slot = 0;

	/* The sign of a difference orders two keys unless they are 2^63 apart. */
	if ((key | node->key[FANOUT - 1]) & POINTER) {
		while (slot < FANOUT - 1 && node->key[masked(slot + 1, 31)] <= key)
			slot++;
		return masked(slot, 31);
	}
	const __u64 *keys = node->key;
#define AT_MOST(i) masked((keys[i] + ~key) >> 63, 1)
	slot = (AT_MOST(8) + AT_MOST(16) + AT_MOST(24)) * 8;
	keys += slot = masked(slot - (slot >> 4 & slot >> 3 & 1), 31); /* 24 + 7 is past the end */
	slot += (AT_MOST(1) + AT_MOST(2)) + (AT_MOST(3) + AT_MOST(4)) +
		(AT_MOST(5) + AT_MOST(6) + AT_MOST(7));
#undef AT_MOST
	return masked(slot, 31);
}

/* Moves from an inner node to the child in `slot`, and asks for it. */
BYWAY_INLINE int descend(struct byway_chain *chain, const struct node *node, struct cursor *cursor,
			 __u64 slot)
{
	__u64 pointer = node->pointer[slot];

	if (!points_forward(pointer, cursor) || pointer % sizeof(*node))
		return DAMAGED;
	if (slot > 0)
		cursor->low = node->key[slot];
	if (slot < FANOUT - 1)
		cursor->not_high = ~(node->key[slot + 1] - 1);
	cursor->offset = pointer - POINTER;
	return byway_read(chain, cursor->offset, sizeof(*node));
}

/* Takes one step towards the cursor's key, and asks for the next node or the value. */
BYWAY_INLINE int search(struct byway_chain *chain, const struct node *node, struct cursor *cursor)
{
	if (!is_valid(node, cursor))
		return DAMAGED;
	__u64 slot = slot_of(node, cursor->key);

	if (node->type == INNER)
		return descend(chain, node, cursor, slot);
	if (node->key[slot] != cursor->key) {
		cursor->offset = 0;
		return 0;
	}
	if (!points_forward(node->pointer[slot], cursor))
		return DAMAGED;
	cursor->offset = POINTER;
	return byway_read(chain, node->pointer[slot] - POINTER, VALUE_BYTES);
}
