/* Counts the keys of a BPF-KV database that are below the input. */
#include "byway.h"

struct node {
	__u64 next, is_leaf, key[31], pointer[31];
};

BYWAY_CHAIN(count, chain)
{
	const struct node *node = (const void *)chain->data;
	__u64 *limit = (void *)chain->scratch;
	static __u64 total; /* each chain has its own */

	if (chain->data_len != sizeof(*node))
		return 1;
	if (!node->is_leaf)
		return byway_read(chain, node->pointer[0] & ~(1ULL << 63), sizeof(*node));
	for (int i = 0; i < 31; i++)
		total += node->key[i] < *limit;
	if (node->next && node->key[30] < *limit)
		return byway_read(chain, node->next, sizeof(*node));
	*limit = total;
	return byway_done(chain, sizeof(total));
}
